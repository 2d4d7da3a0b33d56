"""All that one transport does on the asyncio thread. Each public method is one hop from Trio."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from . import messages, topology
from .consumer import Consumer
from .copier import Copier
from .line import Line, spawn
from .messages import Draft, Progress
from .publisher import Publisher
from .retry_queues import RetryQueues
from .settings import Settings

logger = Logger("nexus_trio.transports")

_HAND_BACK_SECONDS = 2
_SURPLUS_CHECK_SECONDS = 0.25
#: Long enough for a message to get from one retry queue to the next.
_IN_TRANSIT_SECONDS = 0.1
#: Room in the headers for what a copy adds.
_COPY_BYTES = 512


class Session:
    _copier: Copier

    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_recall = on_recall
        self._publisher: Publisher | None = None
        # Made by the first fetch, so that sending or counting takes no message.
        self.consumer: Consumer | None = None
        self._delays: dict[str, float] = {}  # the delay queues we sent to, and when they are due
        self._connecting = asyncio.Lock()
        self._joining = asyncio.Lock()
        self._retries = {queue: RetryQueues(queue) for queue in settings.consumed}
        #: False once it is known that the user may not have retry queues.
        self.defers = True
        self._chores: list[asyncio.Future[None]] = []

    async def publisher(self) -> Publisher:
        async with self._connecting:
            if self._publisher is None or not self._publisher.line.alive:
                publisher = Publisher(self._settings)
                await publisher.line.open(confirms=True)
                self._publisher = publisher
            return self._publisher

    async def start(self) -> None:
        await self.publisher()

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if (consumer := self.consumer) is not None and consumer.line.alive:
            try:
                async with asyncio.timeout(_HAND_BACK_SECONDS):
                    await self._copier.stop()
            except (TransportError, TimeoutError):
                if left := len(consumer.unacked):
                    logger.warning("%d message(s) go back to RabbitMQ as after a crash", left)
        await asyncio.gather(*(each.line.close() for each in (consumer, self._publisher) if each))

    # Sending

    async def publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        settings = self._settings
        contents = [messages.compose(message) for message in batch]
        publisher = await self._set_up()
        for content in contents:
            if error := publisher.oversize(content, _COPY_BYTES):
                raise error
        line, exchange = publisher.line, settings.exchange["name"]
        key = settings.exchange.get("default_publish_routing_key", "")
        if delay and batch:
            ms = math.ceil(round(delay * 1000, 3))
            exchange, key = await line.ask(topology.set_up_delay(line, settings, key, ms))
            self._delays = {q: due for q, due in self._delays.items() if due > time.monotonic()}
            self._delays[key] = time.monotonic() + delay + settings.confirm_timeout
        refusals = await publisher.publish([Draft(exchange, key, each) for each in contents])
        if refusal := next(filter(None, refusals), None):
            raise line.error(refusal)

    async def _set_up(self, *, failed: bool = False) -> Publisher:
        publisher = await self.publisher()
        line, declared = publisher.line, publisher.declared
        if self._settings.auto_setup and "topology" not in declared:
            await line.ask(topology.set_up(line, self._settings))
            declared.add("topology")
        if failed and "failed" not in declared:
            for queue in self._settings.consumed:
                await line.ask(topology.set_up_failed(line, queue))
            declared.add("failed")
        return publisher

    # Receiving

    async def prepare(self) -> None:
        if not self._settings.consumed:
            raise ConfigurationError("this DSN has no queues, so it can only send")
        (await self.publisher()).declared.clear()
        line = (await self._set_up()).line
        for queue in self._settings.consumed:
            await self._count_ready(line, queue)
        await self._set_up(failed=True)
        for queue, retries in self._retries.items():
            await line.ask(retries.prepare(line))
            if retries.forbidden and self.defers:
                self.defers = False
                logger.warning(
                    "Retries will wait in this worker's memory. To let them wait in RabbitMQ, give "
                    "its user permission to configure, write and read %s*. The broker said: %s",
                    topology.own_prefix(queue), retries.forbidden,
                )  # fmt: skip

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        if limit <= 0 or max_bytes <= 0:
            return []
        # After a freeze, the buffer may be full of what the broker has long given to others.
        if self.consumer and self.consumer.unconfirmed_for > self._settings.lease / 2:
            await self._confirm(self.consumer)
        async with self._joining:
            if (consumer := self.consumer) is None or not consumer.line.alive:
                await self.prepare()
                consumer = Consumer(
                    self._settings, self._retries, self._on_recall, after_outage=bool(consumer)
                )
                await consumer.open()
                self.consumer, self._copier = consumer, Copier(consumer, self._set_up)
                self._chores = self._chores or [spawn(self._keep()), spawn(self._share())]
            elif consumer.interrupted:
                await self.prepare()
                consumer.interrupted = False
        return await consumer.get(limit, max_bytes)

    async def wait(self, timeout: float) -> None:
        if self.consumer is not None:
            await self.consumer.wait(timeout)

    # Settling

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if self.consumer is not None and (held := self._held(deliveries)):
            with suppress(TransportError):  # the connection is gone, and they are reported lost
                await self.consumer.ack(held)
        return _unsettled(deliveries)

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        deliveries = [failure.delivery for failure in failures]
        if self._held(deliveries):
            await self._set_up(failed=True)
            await self._copier.park(failures)
        return _unsettled(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if held := self._held(deliveries):
            await self._copier.release({delivery: Progress.of(delivery) for delivery in held})
        return _unsettled(deliveries)

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if held := self._held(deliveries):
            await self._copier.defer({delivery: Progress.of(delivery) for delivery in held})
        return _unsettled(deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        if progress := {d: Progress.of(d) for d in self._held(list(attempts))}:
            for delivery, each in progress.items():
                each.attempts = attempts[delivery]
            await self._copier.record(progress)

    def _held(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return list(filter(self.consumer.holds, deliveries)) if self.consumer else []

    # Keeping what we hold

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if self.consumer is not None:
            await self._confirm(self.consumer)
        return [d for d in _unsettled(deliveries) if not d.receipt.consumer.line.alive]

    async def _confirm(self, consumer: Consumer) -> None:
        """Afterwards, what `consumer` still holds is ours for a lease and a half."""
        try:
            if consumer.line.alive:
                await consumer.barrier(consumer.line.patience)
                await self._copier.refresh(self._settings.consumer_timeout * 3 / 4)
        except TransportError:
            if consumer.line.alive:  # otherwise all that it held is recalled
                raise

    async def _keep(self) -> None:
        """Renews by itself, since the receiver knows nothing of what waits in the buffer."""
        while True:
            await asyncio.sleep(min(1, self._settings.consumer_timeout / 8))
            try:
                await self._copier.refresh(self._settings.consumer_timeout / 2)
            except TransportError as error:
                logger.warning("Could not renew messages before consumer_timeout: %s", error)
                await asyncio.sleep(self._settings.consumer_timeout / 16)
            if self.consumer is not None:
                self.consumer.forget_sizes()

    async def _share(self) -> None:
        """By itself too, since a receiver that has turned slow may not fetch for a long time."""
        while True:
            await asyncio.sleep(_SURPLUS_CHECK_SECONDS)
            try:
                await self._copier.share_surplus()
            except TransportError as error:
                logger.warning("Could not hand back prefetched messages: %s", error)
                await asyncio.sleep(self._settings.rpc_timeout)

    # Counting

    async def statistics(self) -> TransportStatistics:
        """A dead letter on its way between two queues is counted in neither."""
        found = await self._count()
        used = any(retries.height > 1 for retries in self._retries.values())
        if used and not (found.ready or found.delayed or found.in_flight):
            await asyncio.sleep(_IN_TRANSIT_SECONDS)
            return await self._count()
        return found

    async def _count(self) -> TransportStatistics:
        """In the order that messages move, so that one which moves on is not missed."""
        line, queues = (await self.publisher()).line, self._settings.consumed
        consumer = self.consumer
        before = len(consumer.unacked) if consumer else 0
        counts = [await line.ask(topology.count(line, name)) for name in list(self._delays)]
        delayed = sum(filter(None, counts))
        for retries in self._retries.values():
            delayed += await line.ask(retries.count(line), line.patience)
        ready = sum([await self._count_ready(line, queue) for queue in queues])
        buffered = ours = 0
        if consumer is not None and consumer.line.alive:
            await consumer.barrier()
            buffered, ours = len(consumer.buffer), len(consumer.unacked)
        in_flight = max(before, ours) - buffered
        failed = sum([await line.ask(topology.count_failed(line, queue)) for queue in queues])
        return TransportStatistics(ready + buffered, delayed, in_flight, failed)

    async def _count_ready(self, line: Line, queue: str) -> int:
        """A queue on a node that is down is not found either, and must not pass for empty."""
        found = await line.ask(topology.count(line, queue))
        if found is None and self._settings.auto_setup:
            await line.ask(topology.set_up(line, self._settings))
            found = await line.ask(topology.count(line, queue))
        if found is None:
            hint = "" if self._settings.auto_setup else ", and auto_setup is off"
            raise line.error(f"the queue {queue!r} is missing or on a node that is down{hint}")
        return found


def _unsettled(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [delivery for delivery in deliveries if not delivery.receipt.settled]
