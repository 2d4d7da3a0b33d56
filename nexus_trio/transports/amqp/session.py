"""All that one transport does on the asyncio thread. Each public method is one hop from Trio."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from . import delivery_limit, topology
from .connections import Connections
from .consumer import Consumer
from .copier import Copier
from .delays import DelayQueues
from .delivery_limit import Rescuer
from .line import AlarmError, Line, spawn
from .messages import Progress
from .mover import Mover
from .own_queues import OwnQueues
from .purging import Purge
from .sender import Sender
from .settings import Settings
from .stranded import Stranded

logger = Logger("nexus_trio.transports")

_HAND_BACK_SECONDS = 2
_BUFFER_CHECK_SECONDS = 0.25
#: Long enough for a message to get from one queue to the next.
_IN_TRANSIT_SECONDS = 0.1
_TIMED_OUT = re.compile(r"acknowledgement .* timed out\. Timeout value used: (\d+) ms")


class Session:
    _copier: Copier
    _rescuer: Rescuer

    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_recall = on_recall
        self.connections = Connections(settings)
        self.own = {queue: OwnQueues(queue) for queue in settings.consumed}
        self._delays = DelayQueues(settings)
        self._stranded = Stranded(self.own, self.connections)
        self.sender = Sender(settings, self.connections, self._delays)
        # Made by the first fetch, so that sending or counting takes no message.
        self.consumer: Consumer | None = None
        self._consumer_timeout = settings.consumer_timeout
        self._joining = asyncio.Lock()
        self._chores: list[asyncio.Future[None]] = []

    async def start(self) -> None:
        await self.connections.get(None)

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if (consumer := self.consumer) is not None and consumer.line.alive:
            with suppress(TransportError, TimeoutError):
                async with asyncio.timeout(_HAND_BACK_SECONDS):
                    with suppress(TransportError):
                        await self._copier.stop()
                    await consumer.flush_acks()
            if left := len(consumer.unacked):
                logger.warning("%d message(s) go back to RabbitMQ as after a crash", left)
        with suppress(TransportError, TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                await self._stranded.send()
        if left := len(self._stranded):
            logger.warning(
                "If this worker's node of a RabbitMQ cluster has died, %d message(s) stay "
                "unacknowledged until their queue next elects a leader", left,
            )  # fmt: skip
        self._stranded.close()
        await asyncio.gather(
            self.connections.close(), *([consumer.line.close()] if consumer else [])
        )

    # Receiving

    async def prepare(self) -> None:
        if not self._settings.consumed:
            raise ConfigurationError("this DSN has no queues, so it can only send")
        delivery_limit.check_arguments(self._settings)
        line = await self.connections.questions()
        if self._settings.auto_setup:
            await topology.set_up(line, self._settings)
        for queue, own in self.own.items():
            await self._count_ready(line, queue)
            await own.prepare(line)

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        if limit <= 0 or max_bytes <= 0:
            return []
        # After a freeze, the buffer may be full of what the broker has long given to others.
        consumer = self.consumer
        if consumer and consumer.subscriptions.unconfirmed_for > self._settings.lease / 2:
            await self._confirm(consumer)
        async with self._joining:
            if (consumer := self.consumer) is None or not consumer.line.alive:
                consumer = await self._join()
            elif consumer.interrupted:
                await self.prepare()
                consumer.interrupted = False
        await consumer.fill(limit, max_bytes)
        if consumer.returned:
            await self._rescuer.rescue()
        # No await from here on, so a cancelled call takes nothing.
        return consumer.take(limit, max_bytes)

    async def _join(self) -> Consumer:
        for chore in self._chores:
            chore.cancel()
        if self.consumer and (timed_out := _TIMED_OUT.search(self.consumer.line.end_reason)):
            # A policy can set it lower than the DSN says.
            self._consumer_timeout = min(self._consumer_timeout, int(timed_out[1]) / 1000)
        await self.prepare()
        for own in self.own.values():
            await delivery_limit.check_flag(own, self.connections)
        is_first = self.consumer is None
        consumer = Consumer(
            self._settings, self.own, self._delays, self._stranded, self._on_recall,
            after_outage=not is_first,
        )  # fmt: skip
        await consumer.line.open()
        copier = Copier(consumer, self.connections, self.prepare)
        mover = Mover(consumer, copier, self._stranded, self.connections)
        self.consumer, self._copier = consumer, copier
        self._rescuer = Rescuer(consumer, copier, self.connections)
        self._chores = [spawn(self._keep(consumer)), spawn(self._tend_buffer(consumer))]
        if is_first:  # after an outage, a node may still hang
            self._chores.append(spawn(mover.make_spares()))
        try:
            # Before any handler runs: a crash in the middle of a move would double the messages.
            with suppress(TransportError):  # the mover tries again, and reports it
                await mover.wait_for_leaders()
                await mover.bring_orphans_home()
        finally:
            self._chores.append(spawn(mover.run()))
        return consumer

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
                await self._refresh(consumer, 3 / 4)
        except TransportError:
            if consumer.line.alive:  # otherwise all that it held is recalled
                raise

    async def _refresh(self, consumer: Consumer, share: float) -> None:
        """Start `consumer_timeout` afresh for all that have used this share of it."""
        if old := consumer.held_since(time.monotonic() - share * self._consumer_timeout):
            await self._copier.refresh(old)

    async def _keep(self, consumer: Consumer) -> None:
        """Renews by itself, since the receiver knows nothing of what waits in the buffer."""
        while consumer.line.alive:
            await asyncio.sleep(min(1, self._consumer_timeout / 8))
            try:
                await self._refresh(consumer, 1 / 2)
            except TransportError as error:
                logger.warning("Could not renew messages before consumer_timeout: %s", error)
                await asyncio.sleep(self._consumer_timeout / 16)
            consumer.forget_sizes()
            if not consumer.unacked and consumer.subscriptions.unconfirmed_for > 1:
                with suppress(TransportError):  # it notices a silent node before the heartbeat does
                    await consumer.barrier()

    async def _tend_buffer(self, consumer: Consumer) -> None:
        """By itself too, since a receiver that has turned slow may not fetch for a long time."""
        while consumer.line.alive:
            await asyncio.sleep(_BUFFER_CHECK_SECONDS)
            try:
                await self._rescuer.rescue()
                await self._copier.share_surplus()
                # In the holding queue, they come back even if our node of the cluster dies.
                await self._copier.refresh(consumer.held_while_paused())
            except AlarmError:
                pass  # they can stay
            except TransportError as error:
                if consumer.line.alive:
                    logger.warning("Could not copy prefetched messages: %s", error)
                    await asyncio.sleep(self._settings.rpc_timeout)

    # Purging

    async def purge(self) -> int:
        if not self._settings.consumed:
            raise ConfigurationError("this DSN has no queues, so it can only send")
        purge, line = Purge(self._settings, self._delays), await self.connections.questions()
        for queue in self.own:
            await self._count_ready(line, queue)  # it sets up, or names, one that is missing
        await purge.run(self.own.values())
        return purge.removed

    # Counting

    async def statistics(self) -> TransportStatistics:
        """A message that the broker or another worker is just moving is counted in no queue."""
        found = await self._count()
        if not (found.ready or found.delayed or found.in_flight):
            blind_for = self._delays.blind_for(await self.connections.questions())
            await asyncio.sleep(max(_IN_TRANSIT_SECONDS, blind_for))
            return await self._count()
        return found

    async def _count(self) -> TransportStatistics:
        """In the order that messages move, so that one which moves on is not missed."""
        line, consumer = await self.connections.questions(), self.consumer
        moving = len(consumer.in_transit) if consumer else 0
        before = len(consumer.unacked) - moving if consumer else 0
        ready, delayed, failed = 0, len(self._stranded) + await self._delays.count(line), 0
        for queue, own in self.own.items():
            delayed += await own.count_waiting(line)
            ready += await own.count_orphans(line) + await self._count_ready(line, queue)
            failed += await topology.count(line, own.failed) or 0
        buffered = ours = 0
        if consumer is not None and consumer.line.alive:
            await consumer.barrier()
            buffered, ours = len(consumer.buffer), len(consumer.unacked) - len(consumer.in_transit)
            moving = max(moving, len(consumer.in_transit))
        in_flight = max(before, ours, buffered) - buffered
        return TransportStatistics(ready + buffered, delayed + moving, in_flight, failed)

    async def _count_ready(self, line: Line, queue: str) -> int:
        ours = self._subscription(queue)
        found = await topology.look(line, queue)
        if found is None and self._settings.auto_setup:
            await topology.set_up(line, self._settings)
            found = await topology.look(line, queue)
        if found is None:
            hint = "" if self._settings.auto_setup else ", and auto_setup is off"
            raise line.error(f"the queue {queue!r} is missing{hint}")
        # For a quorum queue without a leader, the broker makes up zeros.
        if not found.consumer_count and ours and ours is self._subscription(queue):
            raise line.error(f"the queue {queue!r} does not answer")
        return found.message_count or 0

    def _subscription(self, queue: str) -> object:
        """Ours to that queue, if it is certain that the broker has it."""
        consumer = self.consumer
        if consumer is None or not consumer.line.alive or consumer.subscriptions.changing.locked():
            return None
        return consumer.subscriptions.active.get(queue)


def _unsettled(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [delivery for delivery in deliveries if not delivery.receipt.settled]
