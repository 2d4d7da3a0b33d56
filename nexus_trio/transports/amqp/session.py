"""All that one transport does on the asyncio thread. Each public method is one hop from Trio."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from ..._util.errors import ConfigurationError
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from . import messages, topology
from .consumer import Consumer
from .holding import Holding
from .line import spawn
from .messages import Draft
from .publisher import Publisher
from .settings import Settings

logger = logging.getLogger("nexus_trio.transports")

_HAND_BACK_SECONDS = 2


class Session:
    _holding: Holding

    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_recall = on_recall
        self._publisher: Publisher | None = None
        # Made by the first fetch, so that sending or counting takes no message.
        self.consumer: Consumer | None = None
        self._delays: dict[str, float] = {}  # the delay queues we sent to, and when they are due
        self._connecting = asyncio.Lock()
        self._joining = asyncio.Lock()
        self._copying = asyncio.Lock()
        self._keeper: asyncio.Future[None] | None = None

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
        if self._keeper is not None:
            self._keeper.cancel()
        if (consumer := self.consumer) is not None and consumer.line.alive:
            try:
                async with asyncio.timeout(_HAND_BACK_SECONDS):
                    await consumer.stop()
                    await self.release(list(consumer.unacked.values()))
                    await self._holding.remove()
            except (TransportError, TimeoutError):
                if left := len(consumer.unacked):
                    logger.warning("%d message(s) go back to RabbitMQ as after a crash", left)
        await asyncio.gather(*(each.line.close() for each in (consumer, self._publisher) if each))

    # Sending

    async def publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        settings = self._settings
        contents = [messages.compose(message) for message in batch]
        publisher = await self._set_up()
        if error := next(filter(None, map(publisher.oversize, contents)), None):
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
            if await line.ask(topology.count(line, queue)) is None:
                raise line.error(f"there is no queue {queue!r}, and auto_setup is off")
        await self._set_up(failed=True)

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        if limit <= 0 or max_bytes <= 0:
            return []
        async with self._joining:
            if (consumer := self.consumer) is None or not consumer.line.alive:
                await self.prepare()
                consumer = Consumer(
                    self._settings, self._on_recall, after_outage=consumer is not None
                )
                await consumer.open()
                self.consumer, self._holding = consumer, Holding(consumer)
                self._keeper = self._keeper or spawn(self._keep())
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
        by_delivery = {failure.delivery: failure for failure in failures}

        async def park(held: list[Delivery]) -> None:
            publisher = await self._set_up(failed=True)
            room, drafts = publisher.line.properties_room, {}
            for delivery in held:
                content = messages.parked(delivery.receipt.content, by_delivery[delivery], room)
                drafts[delivery] = Draft("", topology.failed_queue(delivery.receipt.queue), content)
            if refusal := await self._move(publisher, drafts):
                raise publisher.line.error(refusal)

        await self._copy(list(by_delivery), park)
        return _unsettled(list(by_delivery))

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """As copies, since the broker would mark the originals redelivered, like a crash's."""

        async def hand_back(held: list[Delivery]) -> None:
            drafts = {}
            for d in held:
                content = messages.handed_back(d.receipt.content, d.attempts, d.suspect)
                drafts[d] = Draft("", d.receipt.queue, content)
            if await self._move(await self._set_up(), drafts):
                held[0].receipt.consumer.requeue(held)  # a full queue still takes its own back

        await self._copy(deliveries, hand_back)
        return _unsettled(deliveries)

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        await self._swap_old()
        return [d for d in _unsettled(deliveries) if not d.receipt.consumer.holds(d)]

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._swap(list(attempts), attempts.__getitem__)

    async def _keep(self) -> None:
        """Renews by itself, since the receiver knows nothing of what waits in the buffer."""
        while True:
            await asyncio.sleep(min(1, self._settings.consumer_timeout / 8))
            try:
                await self._swap_old()
            except TransportError as error:
                logger.warning("Could not renew messages before consumer_timeout: %s", error)
                await asyncio.sleep(self._settings.consumer_timeout / 16)
            if self.consumer is not None:
                self.consumer.forget_sizes()

    async def _swap_old(self) -> None:
        if self.consumer is not None:
            before = time.monotonic() - self._settings.consumer_timeout / 2
            old = [d for d in self.consumer.unacked.values() if d.receipt.since < before]
            await self._swap(old, lambda d: max(d.attempts, d.receipt.recorded))

    async def _swap(self, deliveries: list[Delivery], count: Callable[[Delivery], int]) -> None:
        async def swap(held: list[Delivery]) -> None:
            publisher = await self.publisher()
            await self._holding.swap(publisher, {d: count(d) for d in self._held(held)})

        if deliveries:
            await self._copy(deliveries, swap)

    async def _copy(
        self, deliveries: Sequence[Delivery], work: Callable[[list[Delivery]], Awaitable[None]]
    ) -> None:
        """Copy and ack as one step: a cancellation between the two would double the message."""

        async def alone() -> None:
            async with self._copying:
                if held := self._held(deliveries):
                    await work(held)

        await asyncio.shield(spawn(alone()))

    async def _move(self, publisher: Publisher, drafts: Mapping[Delivery, Draft]) -> str | None:
        """Ack each whose copy is confirmed. Returns why another's was not."""
        held = self._held(list(drafts))
        refusals = await publisher.publish([drafts[delivery] for delivery in held])
        await self.ack([d for d, refusal in zip(held, refusals, strict=True) if not refusal])
        return next(filter(None, refusals), None)

    def _held(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return [d for d in deliveries if self.consumer is not None and self.consumer.holds(d)]

    # Counting

    async def statistics(self) -> TransportStatistics:
        """In the order that messages move, so that one on its way is never missed."""
        line, queues = (await self.publisher()).line, self._settings.consumed

        async def total(names: list[str]) -> int:
            counts = [await line.ask(topology.count(line, name)) for name in names]
            return sum(filter(None, counts))

        consumer = self.consumer
        before = len(consumer.unacked) if consumer else 0
        delayed, ready = await total(list(self._delays)), await total(queues)
        buffered = ours = 0
        if consumer is not None and consumer.line.alive:
            await consumer.barrier()
            buffered, ours = len(consumer.buffer), len(consumer.unacked)
        in_flight = max(before, ours) - buffered
        failed = await total([topology.failed_queue(queue) for queue in queues])
        return TransportStatistics(ready + buffered, delayed, in_flight, failed)


def _unsettled(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [delivery for delivery in deliveries if not delivery.receipt.settled]
