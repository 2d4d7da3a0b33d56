"""Counting a transport's messages, in all the queues that they pass through and in this process."""

import asyncio
from collections.abc import Callable, Mapping

from ...messenger.transport import TransportStatistics
from . import topology
from .connection import Connection
from .consumer import Consumer
from .delays import DelayQueues
from .own_queues import OwnQueues
from .pool import ConnectionPool
from .resender import Resender
from .settings import Settings

#: Long enough for a message to get from one queue to the next.
_IN_TRANSIT_SECONDS = 0.1


class MessageCounter:
    """`consumer` gives the session's present one, if it has begun to consume."""

    def __init__(
        self,
        settings: Settings,
        pool: ConnectionPool,
        own: Mapping[str, OwnQueues],
        delays: DelayQueues,
        resender: Resender,
        consumer: Callable[[], Consumer | None],
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._own = own
        self._delays = delays
        self._resender = resender
        self._consumer = consumer

    async def statistics(self) -> TransportStatistics:
        """A message that the broker or another worker is just moving is counted in no queue."""
        found = await self._count()
        if not (found.ready or found.delayed or found.in_flight):
            unreliable_for = self._delays.unreliable_for(await self._pool.for_queries())
            await asyncio.sleep(max(_IN_TRANSIT_SECONDS, unreliable_for))
            return await self._count()
        return found

    async def _count(self) -> TransportStatistics:
        """In the order that messages move, so that one which moves on is not missed."""
        connection, consumer = await self._pool.for_queries(), self._consumer()
        moving = len(consumer.in_transit) if consumer else 0
        before = len(consumer.unacked) - moving if consumer else 0
        ready, delayed, failed = 0, len(self._resender) + await self._delays.count(connection), 0
        for queue, own in self._own.items():
            delayed += await own.count_waiting(connection)
            ready += await own.count_orphans(connection) + await self.count_ready(connection, queue)
            failed += await topology.count(connection, own.failed) or 0
        buffered = ours = 0
        if consumer is not None and consumer.connection.alive:
            await consumer.barrier()
            buffered, ours = len(consumer.buffer), len(consumer.unacked) - len(consumer.in_transit)
            moving = max(moving, len(consumer.in_transit))
        in_flight = max(before, ours, buffered) - buffered
        return TransportStatistics(ready + buffered, delayed + moving, in_flight, failed)

    async def count_ready(self, connection: Connection, queue: str) -> int:
        """Of a work queue. One that is missing is set up, or named in an error."""
        ours = self._subscription(queue)
        found = await topology.find_queue(connection, queue)
        if found is None and self._settings.auto_setup:
            await topology.set_up(connection, self._settings)
            found = await topology.find_queue(connection, queue)
        if found is None:
            hint = "" if self._settings.auto_setup else ", and auto_setup is off"
            raise connection.error(f"the queue {queue!r} is missing{hint}")
        # For a quorum queue without a leader, the broker makes up zeros.
        if not found.consumer_count and ours and ours is self._subscription(queue):
            raise connection.error(f"the queue {queue!r} does not answer")
        return found.message_count or 0

    def _subscription(self, queue: str) -> object:
        """Ours to that queue, if it is certain that the broker has it."""
        consumer = self._consumer()
        if consumer is None or not consumer.connection.alive:
            return None
        subscriptions = consumer.subscriptions
        return None if subscriptions.changing.locked() else subscriptions.active.get(queue)
