"""All that one transport does on the asyncio thread. Each public method is one hop from Trio."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from ...messenger.queued import OnRemoved
from ...messenger.transport import TransportStatistics
from . import delivery_limit, topology
from .connection import AlarmError, spawn
from .consumer import Consumer
from .copier import Copier
from .counting import MessageCounter
from .delays import DelayQueues
from .delivery_limit import DeliveryLimitGuard
from .messages import Progress
from .mover import Mover
from .own_queues import OwnQueues
from .pool import ConnectionPool
from .purging import Purge, length_for_steps
from .renewal import Renewer
from .resender import Resender
from .sender import Sender
from .settings import Settings
from .stuck import StuckQueues

logger = Logger("nexus_trio.transports")

_HAND_BACK_SECONDS = 2
_BUFFER_CHECK_SECONDS = 0.25


class Session:
    _copier: Copier
    _renewer: Renewer
    _limit_guard: DeliveryLimitGuard

    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_recall = on_recall
        self.pool = ConnectionPool(settings)
        self.own = {queue: OwnQueues(queue) for queue in settings.consumed}
        self._stuck = StuckQueues(self.own.values(), self.pool)
        self._delays = DelayQueues(settings)
        self._resender = Resender(self.own, self._stuck, self.pool)
        self.sender = Sender(settings, self.pool, self._delays)
        # Made by the first fetch, so that sending or counting takes no message.
        self.consumer: Consumer | None = None
        self._counter = MessageCounter(
            settings,
            self.pool,
            self.own,
            self._delays,
            self._resender,
            lambda: self.consumer,
        )
        self._starting = asyncio.Lock()
        self._tasks: list[asyncio.Future[None]] = []

    async def start(self) -> None:
        await self.pool.get(None)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if (consumer := self.consumer) is not None and consumer.connection.alive:
            with suppress(TransportError, TimeoutError):
                async with asyncio.timeout(_HAND_BACK_SECONDS):
                    with suppress(TransportError):
                        await self._copier.stop()
                    await consumer.flush_acks()
            if left := len(consumer.unacked):
                logger.warning("%d message(s) go back to RabbitMQ as after a crash", left)
        with suppress(TransportError, TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                await self._resender.send()
        if left := len(self._resender):
            logger.warning(
                "If this worker's node of a RabbitMQ cluster has died, %d message(s) stay "
                "unacknowledged until their queue next elects a leader", left,
            )  # fmt: skip
        self._resender.close()
        await asyncio.gather(
            self.pool.close(), *([consumer.connection.close()] if consumer else [])
        )

    # Receiving

    async def prepare(self) -> None:
        self._require_queues()
        topology.check_names(self._settings)
        delivery_limit.check_arguments(self._settings)
        connection = await self.pool.for_queries()
        if self._settings.auto_setup:
            await topology.set_up(connection, self._settings)
        for queue, own in self.own.items():
            await self._counter.count_ready(connection, queue)
            await own.prepare(connection)

    def _require_queues(self) -> None:
        if not self._settings.consumed:
            raise ConfigurationError("this DSN has no queues, so it can only send")

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        if limit <= 0 or max_bytes <= 0:
            return []
        # After a freeze, the buffer may be full of what the broker has long given to others.
        consumer = self.consumer
        if consumer and consumer.subscriptions.unconfirmed_for > self._settings.lease / 2:
            await self._renewer.renew()
        async with self._starting:
            if (consumer := self.consumer) is None or not consumer.connection.alive:
                consumer = await self._start_consumer()
            elif consumer.interrupted:
                await self.prepare()
                consumer.interrupted = False
        await consumer.fill(limit, max_bytes)
        if consumer.returned:
            await self._limit_guard.swap_returned()
        # No await from here on, so a cancelled call takes nothing.
        return consumer.take(limit, max_bytes)

    async def _start_consumer(self) -> Consumer:
        for task in self._tasks:
            task.cancel()
        await self.prepare()
        for own in self.own.values():
            await delivery_limit.check_flag(own, self.pool)
        if not (is_first := self.consumer is None):
            await self._stuck.check_all()
        consumer = Consumer(
            self._settings, self.own, self._stuck, self._delays, self._resender, self._on_recall,
            after_outage=not is_first,
        )  # fmt: skip
        await consumer.connection.open()
        copier = Copier(consumer, self.pool, self.prepare)
        mover = Mover(consumer, copier, self._resender, self.pool)
        self.consumer, self._copier = consumer, copier
        self._limit_guard = DeliveryLimitGuard(consumer, copier, self.pool)
        timeout = (self._settings if is_first else self._renewer).consumer_timeout
        self._renewer = Renewer(consumer, copier, timeout)
        self._tasks = [spawn(self._renewer.run()), spawn(self._watch_buffer(consumer))]
        if is_first:  # after an outage, a node may still hang
            self._tasks.append(spawn(mover.make_spares()))
        try:
            # Before any handler runs: a crash in the middle of a move would double the messages.
            with suppress(TransportError):  # the mover tries again, and reports it
                await mover.wait_for_leaders()
                await mover.return_orphans()
        finally:
            self._tasks.append(spawn(mover.run()))
        return consumer

    async def wait(self, timeout: float) -> None:
        if self.consumer is not None:
            await self.consumer.wait(timeout)

    # Settling

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if self.consumer is not None and (held := self._held(deliveries)):
            with suppress(TransportError):  # the connection is gone, and they are reported lost
                await self.consumer.ack(held)
        return await self._unsettled(deliveries)

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        deliveries = [failure.delivery for failure in failures]
        if self._held(deliveries):
            await self._copier.park(failures)
        return await self._unsettled(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if held := self._held(deliveries):
            await self._copier.release({delivery: Progress.of(delivery) for delivery in held})
        return await self._unsettled(deliveries)

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if held := self._held(deliveries):
            await self._copier.defer({delivery: Progress.of(delivery) for delivery in held})
        return await self._unsettled(deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        if progress := {d: Progress.of(d) for d in self._held(list(attempts))}:
            for delivery, each in progress.items():
                each.attempts = attempts[delivery]
            await self._copier.record(progress)

    def _held(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return list(filter(self.consumer.holds, deliveries)) if self.consumer else []

    async def _unsettled(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """A copy that an earlier call left running may have just acked some. They are not lost."""
        left, consumer = _unconfirmed(deliveries), self.consumer
        if left and consumer is not None and consumer.connection.alive:
            with suppress(TransportError):
                await consumer.barrier()
        return _unconfirmed(left)

    # Keeping what we hold

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        if self.consumer is not None:
            await self._renewer.renew()
        return [d for d in _unconfirmed(deliveries) if not d.receipt.consumer.connection.alive]

    async def _watch_buffer(self, consumer: Consumer) -> None:
        """By itself, since a receiver that has turned slow may not fetch for a long time."""
        while consumer.connection.alive:
            await asyncio.sleep(_BUFFER_CHECK_SECONDS)
            try:
                await self._limit_guard.swap_returned()
                await self._copier.share_surplus()
                # In the holding queue, they come back even if our node of the cluster dies.
                await self._copier.refresh(consumer.held_while_paused())
            except AlarmError:
                pass  # they can stay
            except TransportError as error:
                if consumer.connection.alive:
                    logger.warning("Could not copy prefetched messages: %s", error)
                    await asyncio.sleep(self._settings.rpc_timeout)

    # On call

    async def check_purge(self) -> None:
        self._require_queues()
        connection = await self.pool.for_queries()
        for queue in self.own:
            await self._counter.count_ready(connection, queue)
            await length_for_steps(connection, queue)

    async def purge(self, on_removed: OnRemoved) -> None:
        purge = Purge(self._settings, self._delays, on_removed)  # what is sent from now on stays
        await self.check_purge()
        await purge.run(self.own.values())

    async def statistics(self) -> TransportStatistics:
        return await self._counter.statistics()


def _unconfirmed(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [delivery for delivery in deliveries if not delivery.receipt.settled]
