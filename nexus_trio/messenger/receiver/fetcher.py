"""The fetch loop: the part of a receiver that fails when the broker does, and is restarted."""

import math
from collections.abc import Collection, Sequence

import trio

from ..._util.allocator import LARGE_BLOCK, return_freed_memory, return_large_blocks
from ..envelope import Delivery
from .blockage import Blockage
from .intake import Intake
from .pausing import PauseWatch
from .rules.stages import COUNTING, OFFERED, READY, RETURNING, RUNNING, WAITING
from .rules.window import Fetch, Pool, types_of
from .scheduler import Scheduler
from .surplus import Surplus

#: How often it looks for a backlog to fetch past, or a surplus to hand back, if there may be one.
REVIEW_SECONDS = 0.25
#: How long a broker may stay silent before the receivers below it stop waiting for its answer.
PATIENCE_SECONDS = 1


class Fetcher:
    """It also hands the surplus back. That happens between fetches, or one could overtake it."""

    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._scheduler = scheduler
        self.intake = intake
        self.blockage = Blockage(intake)
        self.pause_watch = PauseWatch(scheduler, intake)
        self.fetched = 0
        self._supply = intake.supply
        self._surplus = Surplus(scheduler, intake)
        self._answers = 0
        self._unwanted: Sequence[Pool] = ()  # by the last fetch
        self._review_at = math.inf
        self._expecting = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        """Fetch whenever there is room, until the intake closes."""
        # Actors spawned along with this one open their loops first, so the first fetch fills them.
        await trio.lowlevel.checkpoint()
        try:
            await self.pause_watch.look()
            while not self.intake.closed:
                await self._fetch_or_wait()
        finally:
            self._expect_more(False)  # a broker that is away must not starve the others

    async def _fetch_or_wait(self) -> None:
        intake = self.intake
        if intake.fatal is not None:
            error, intake.fatal = intake.fatal, None
            raise error
        # After a stall, our own leases may have run out, and we would fetch those messages again.
        await intake.leases.renew_if_due()
        intake.targets.count_slots(in_use=bool(intake.jobs))
        self._review()
        if intake.packed:
            await self._unpack_or_wait()
            return

        planned = intake.window.fetches(trio.current_time(), near_cap=intake.is_near_cap)
        self._supply.begin_round(planned, is_held_up=intake.window.is_held_up)
        asked, found = [], 0
        for fetch in planned:
            if (limit := min(fetch.limit, self._room(fetch.pool))) > 0:
                asked.append(fetch)
                found += await self._fetch(fetch, limit)
        if not asked:
            await self._wait_for_room()
        elif found:
            await trio.lowlevel.checkpoint()
        elif all(fetch.pool is None for fetch in asked) and not self._supply.outdated:
            await self._wait_for_news(asked[0])

    async def _unpack_or_wait(self) -> None:
        if self.intake.room_to_unpack > 0:
            self._scheduler.unpack_more(self.intake, self._unwanted)
            await trio.lowlevel.checkpoint()
        else:
            self.intake.targets.flush()
            await self._wait_for_room()

    async def _fetch(self, fetch: Fetch, limit: int) -> int:
        intake, cap = self.intake, self.intake.config.max_bytes_in_flight
        lease = intake.leases.from_now()
        # An eighth at a time, since a transport may need several copies of what it fetches.
        max_bytes = min(cap - intake.bytes, max(cap // 8, 2**20))
        deliveries = await intake.broker.get(limit, max_bytes, self._skipped(fetch))
        busy = intake.window.common_busy
        self._answers += 1
        self._expect_more(self._supply.answered(fetch, found=bool(deliveries)))
        found: Collection[Pool] = ()
        if deliveries:
            self.fetched += len(deliveries)
            # A fetch ends with the message that reaches `max_bytes`, so a large one is often last.
            if deliveries[-1].size >= LARGE_BLOCK:
                return_large_blocks()
                return_freed_memory()  # what the first such fetch has left in the heap
            intake.leases.taken(lease)
            found = self._admit(deliveries, fetch)
        usable = intake.window.common_busy > busy
        intake.window.fetched(fetch, found, len(deliveries), trio.current_time(), usable=usable)
        return len(deliveries)

    def _skipped(self, fetch: Fetch) -> set[str]:
        return types_of(fetch.skipped) | self.intake.withheld_types

    def _admit(self, deliveries: Sequence[Delivery], fetch: Fetch) -> list[Pool]:
        """Returns the pools that they were for."""
        held = {pool: pool.held for pool in self.intake.window.pools}
        self._unwanted = fetch.unwanted
        self._scheduler.admit(self.intake, deliveries, fetch.unwanted)
        return [pool for pool in held if pool.held > held[pool]]

    def _room(self, backlogged: Pool | None) -> int:
        """What the caps, the message limit and the ranks allow."""
        intake, scheduler = self.intake, self._scheduler
        if intake.closed or intake.fatal or scheduler.priority.outranks(intake.rank):
            return 0
        if intake.paused.everything:
            return 0
        if intake.packed or intake.must_wait_for_returns:
            return 0  # whatever came would overtake them
        keyed = intake.window.keyed
        if keyed and any(pool.counts[RETURNING] for pool in (*keyed, intake.targets.unrouted)):
            return 0  # later messages of their keys would overtake them
        # A backlog leaves some of the caps to the other handlers.
        if intake.is_near_cap if backlogged and backlogged.busy else intake.fullness >= 1:
            intake.targets.flush()
            return 0
        room = intake.config.max_in_flight - len(intake.jobs)
        if (budget := scheduler.budget) == math.inf or intake.awaited:
            return room
        for other in scheduler.intakes.values():
            if intake.rank is None or other.rank is None or other.rank <= intake.rank:
                budget -= other.count(COUNTING, READY)
            else:  # its share of the limit is ours for the taking
                budget += other.count(OFFERED)
        return min(room, int(budget))

    async def _wait_for_room(self) -> None:
        intake = self.intake
        if intake.paused.everything:
            self._expect_more(False)
        elif self._scheduler.priority.outranks(intake.rank):
            self._expect_more(True)  # it must have its look before a lower one goes on
        elif intake.rank is not None and len(intake.jobs) == intake.count(WAITING):
            self._expect_more(False)  # it is full of messages that wait
        with trio.move_on_at(self._next_review()):
            await intake.wait_changed()

    async def _wait_for_news(self, fetch: Fetch) -> None:
        intake = self.intake
        self._scheduler.changed.set()
        if self._scheduler.flush_when_dry:
            intake.targets.flush()
        with self._supply.idle_wait as idle_wait:
            idle_wait.deadline = self._next_review()
            if not idle_wait.cancel_called:
                await intake.broker.wait(intake.config.poll_interval, self._skipped(fetch))

    # Backlogs and surplus

    def _next_review(self) -> float:
        intake, now = self.intake, trio.current_time()
        if self._in_the_way() or self._surplus.may_arise():
            self._review_at = min(self._review_at, now + REVIEW_SECONDS)
        elif not intake.jobs:
            self._review_at = math.inf
        return min(self._review_at, self.blockage.review(now))

    def _review(self) -> None:
        if (now := trio.current_time()) >= self._review_at:
            self._review_at = math.inf
            for pool in self._in_the_way():
                self.intake.window.overflowed(pool)
            if jobs := self._surplus.choose(now):
                self._supply.may_have_more()
                self._expect_more(True)
                self._scheduler.hand_back_surplus(self.intake, jobs)
        self._next_review()

    def _in_the_way(self) -> list[Pool]:
        return [] if self._supply.ran_dry else self.intake.window.in_the_way()

    # Ranks

    def _expect_more(self, expected: bool) -> None:
        self._supply.expects_more = expected
        self._scheduler.review_rank(self.intake)
        if expected:
            self._expecting.unpark_all()

    async def watch_broker(self) -> None:
        """A broker that answers no fetch or ack must not starve the receivers below it."""
        while True:
            while not self._supply.expects_more:
                await self._expecting.park()
            answers, was_stuck = self._answers, self._only_waits_for_broker()
            await trio.sleep(PATIENCE_SECONDS)
            if was_stuck and answers == self._answers and self._only_waits_for_broker():
                self._expect_more(False)

    def _only_waits_for_broker(self) -> bool:
        outranked = self._scheduler.priority.outranks(self.intake.rank)
        return not outranked and not self.intake.count(READY, RUNNING)
