"""Moving retries on when their stay in a wait queue is over, and dead workers' stand-ins home.

The workers do this themselves. The broker's dead-lettering loses a message, or hides it for three
minutes, if the next queue is full or is still starting.

A retry enters the wait queue with the longest stay that its wait allows, so the stays in one queue
end in the order of that queue. AMQP cannot look at a message without taking it. So a worker takes
messages from the head until it meets one whose stay is not over, and files them all again by what
is left of their waits. That last one says when to come back.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from pamqp.commands import Queue

from ..._util.errors import describe
from ..._util.logs import Logger
from ...messenger.errors import TransportError
from . import topology
from .consumer import Consumer
from .copier import Copier
from .own_queues import OwnQueues
from .pool import ConnectionPool, Use
from .resender import Resender
from .subscriptions import Purpose

logger = Logger("nexus_trio.transports")

_MAX_BATCH = 1000
#: A worker that dies while it moves messages leaves them at the head, ahead of what we have seen.
_LONGEST_REST_SECONDS = 10
_STUCK_SECONDS = 1
_ORPHAN_SECONDS = 0.5
#: How many holding queues one worker looks at in that time. The workers share the job.
_ORPHAN_LOOKS = 4
#: Asking for a queue that is missing leaves an error in the broker's log, so it is done seldom.
_SEARCH_SECONDS = 300
#: Workers that start together can count each other after this long.
_SPARES_SECONDS = 1


class Mover:
    def __init__(
        self, consumer: Consumer, copier: Copier, resender: Resender, pool: ConnectionPool
    ) -> None:
        self._consumer = consumer
        self._copier = copier
        self._resender = resender
        self._pool = pool
        self._for_queries = pool.for_queries
        self._moving = asyncio.Lock()
        self._looks = itertools.count(int(consumer.name, 16), _ORPHAN_LOOKS)
        self._searched_at = time.monotonic()
        self._troubles: dict[object, str] = {}  # of the steps that are failing

    async def run(self) -> None:
        """Until the consumer's connection ends."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self._watch_holdings))
            tasks.create_task(self._repeat(self._resend))
            tasks.create_task(self._repeat(self._check_stuck))
            for own in self._consumer.own.values():
                for name in own.waits:
                    tasks.create_task(self._repeat(partial(self._move_waits, own, name)))

    async def _repeat(self, step: Callable[[], Awaitable[float]]) -> None:
        """`step` returns the seconds until it is due again."""
        while self._consumer.connection.alive:
            try:
                rest = await step()
                self._troubles.pop(step, None)
            except Exception as error:  # whatever it is, retries must not stop in silence
                if self._consumer.connection.alive and str(error) not in self._troubles.values():
                    logger.warning("Could not move waiting messages on: %s", describe(error))
                self._troubles[step], rest = str(error), 1
            await asyncio.sleep(min(rest, _LONGEST_REST_SECONDS))

    async def make_spares(self) -> None:
        await asyncio.sleep(_SPARES_SECONDS)
        with suppress(TransportError):  # a worker that lacks one makes it, or reports why not
            for own in self._consumer.own.values():
                if own.is_quorum:
                    async with self._pool.open_extra() as connection:
                        await own.keep_spares(connection)

    async def wait_for_leaders(self) -> None:
        """A quorum queue is counted as empty until it has a leader, but a pull waits for one.

        The last holding queue is a spare. A pull would look like its use, and have another made.
        """
        for own in self._consumer.own.values():
            for name in [*own.waits, *own.holdings[:-1]] if own.is_quorum else ():
                found = await self._find_queue(name)
                if found is not None and not (found.message_count or found.consumer_count):
                    await self._move(own, name, 1)

    async def _find_queue(self, name: str) -> Queue.DeclareOk | None:
        """`None` if it is missing or down, when a pull would end the consumer's connection."""
        with topology.skip_if_down():
            return await topology.find_queue(await self._for_queries(), name)
        return None

    async def _resend(self) -> float:
        await self._resender.send()
        return _LONGEST_REST_SECONDS

    async def _check_stuck(self) -> float:
        await self._consumer.stuck.check_stuck()
        return _STUCK_SECONDS

    async def _move_waits(self, own: OwnQueues, name: str) -> float:
        connection, began = await self._for_queries(), time.monotonic()
        if (ready := await topology.count(connection, name)) is None:
            await own.declare(connection, name)
        # The stay of a message that comes after this count ends later still.
        ends = await self._move(own, name, ready or 0)
        return min([*ends, began + own.waits[name]]) - time.monotonic()

    async def return_orphans(self) -> None:
        for own in self._consumer.own.values():
            for name in list(own.holdings):
                await self._empty_holding(own, name)

    async def _watch_holdings(self) -> float:
        async with self._moving:  # what our own holding queue had when we took it
            await self._copier.move_on()
        search, first = time.monotonic() > self._searched_at + _SEARCH_SECONDS, next(self._looks)
        for own in self._consumer.own.values():
            if search or not own.holdings:
                self._searched_at = time.monotonic()
                await own.find_holdings(await self._for_queries())
            known = list(own.holdings)
            turn = {known[(first + n) % len(known)] for n in range(_ORPHAN_LOOKS) if known}
            for name in turn.union(known[-1:]):
                await self._empty_holding(own, name)
        return _ORPHAN_SECONDS

    async def _empty_holding(self, own: OwnQueues, name: str) -> None:
        """A classic queue keeps stand-ins ready while their owner is slow to read them.

        A quorum queue gives a living owner all at once, but may go on counting a dead consumer.
        """
        if (found := await self._find_queue(name)) is not None:
            # Workers take the first that is free, so only now can the next one come into use.
            if name == own.holdings[-1] and (found.consumer_count or found.message_count):
                await own.holding(await self._for_queries(), len(own.holdings))
            if own.is_quorum or not found.consumer_count:
                await self._move(own, name, found.message_count or 0)

    async def _move(self, own: OwnQueues, name: str, most: int) -> list[float]:
        """Stops at messages whose stays are not over, and returns when those would have ended."""
        size = 1
        while most > 0 and name not in self._consumer.stuck:
            async with self._moving:
                await self._copier.move_on()  # what a failure has left, so that nothing piles up
                self._pool.check_alarm(Use.COPIES)
                await self._consumer.pull(Purpose.MOVE, name, own.queue, min(size, most))
                moved = await self._copier.move_on()
            stays = [d.receipt.stay_ends for d in moved if d.receipt.stay_ends is not None]
            ends = [end for end in stays if end > time.monotonic()]
            if ends or not moved:
                return ends
            most, size = most - len(moved), min(4 * size, _MAX_BATCH)
        return []
