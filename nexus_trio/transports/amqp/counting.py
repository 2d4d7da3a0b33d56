"""Counting a transport's messages, in all the queues that they pass through and in this process."""

import asyncio
from collections.abc import Callable, Mapping

from ...messenger.transport import TransportStatistics
from . import topology
from .connections import Connections
from .consumer import Consumer
from .delays import DelayQueues
from .line import Line
from .own_queues import OwnQueues
from .settings import Settings
from .stranded import Stranded

#: Long enough for a message to get from one queue to the next.
_IN_TRANSIT_SECONDS = 0.1


class MessageCounter:
    """`consumer` gives the session's present one, if it has begun to consume."""

    def __init__(
        self,
        settings: Settings,
        connections: Connections,
        own: Mapping[str, OwnQueues],
        delays: DelayQueues,
        stranded: Stranded,
        consumer: Callable[[], Consumer | None],
    ) -> None:
        self._settings = settings
        self._connections = connections
        self._own = own
        self._delays = delays
        self._stranded = stranded
        self._consumer = consumer

    async def statistics(self) -> TransportStatistics:
        """A message that the broker or another worker is just moving is counted in no queue."""
        found = await self._count()
        if not (found.ready or found.delayed or found.in_flight):
            blind_for = self._delays.blind_for(await self._connections.questions())
            await asyncio.sleep(max(_IN_TRANSIT_SECONDS, blind_for))
            return await self._count()
        return found

    async def _count(self) -> TransportStatistics:
        """In the order that messages move, so that one which moves on is not missed."""
        line, consumer = await self._connections.questions(), self._consumer()
        moving = len(consumer.in_transit) if consumer else 0
        before = len(consumer.unacked) - moving if consumer else 0
        ready, delayed, failed = 0, len(self._stranded) + await self._delays.count(line), 0
        for queue, own in self._own.items():
            delayed += await own.count_waiting(line)
            ready += await own.count_orphans(line) + await self.count_ready(line, queue)
            failed += await topology.count(line, own.failed) or 0
        buffered = ours = 0
        if consumer is not None and consumer.line.alive:
            await consumer.barrier()
            buffered, ours = len(consumer.buffer), len(consumer.unacked) - len(consumer.in_transit)
            moving = max(moving, len(consumer.in_transit))
        in_flight = max(before, ours, buffered) - buffered
        return TransportStatistics(ready + buffered, delayed + moving, in_flight, failed)

    async def count_ready(self, line: Line, queue: str) -> int:
        """Of a work queue. One that is missing is set up, or named in an error."""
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
        consumer = self._consumer()
        if consumer is None or not consumer.line.alive or consumer.subscriptions.changing.locked():
            return None
        return consumer.subscriptions.active.get(queue)
