"""The fetch loop: the part of a receiver that fails when the broker does, and is restarted."""

import itertools
import math

import trio

from .blockage import Blockage
from .intake import Intake
from .job import Job
from .rules.stages import COUNTING, OFFERED, PAUSED, READY, RETURNING, RUNNING, WAITING
from .rules.window import Fetch, Pool, types_of
from .scheduler import Scheduler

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
        self.fetched = 0
        self._answers = 0
        self._review_at = math.inf
        self._expecting = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        """Fetch whenever there is room, until the intake closes."""
        # Actors spawned along with this one open their loops first, so the first fetch fills them.
        await trio.lowlevel.checkpoint()
        try:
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

        asked, found = [], 0
        for fetch in intake.window.fetches(trio.current_time()):
            if (limit := min(fetch.limit, self._room(fetch.pool))) > 0:
                asked.append(fetch)
                found += await self._fetch(fetch, limit)
        if not asked:
            await self._wait_for_room()
        elif found:
            await trio.lowlevel.checkpoint()
        elif all(fetch.pool is None for fetch in asked) and not intake.freed_a_key:
            await self._wait_for_news(asked[0])

    async def _fetch(self, fetch: Fetch, limit: int) -> int:
        intake, cap = self.intake, self.intake.config.max_bytes_in_flight
        lease, intake.freed_a_key = intake.leases.from_now(), False
        # An eighth at a time, since a transport may need several copies of what it fetches.
        max_bytes = min(cap - intake.bytes, max(cap // 8, 2**20))
        deliveries = await intake.broker.get(limit, max_bytes, types_of(fetch.passed))
        busy = intake.window.common_busy
        intake.ran_dry = not (deliveries or intake.freed_a_key or fetch.passed)
        self._answers += 1
        self._expect_more(bool(deliveries or intake.freed_a_key or fetch.pool))
        if deliveries:
            self.fetched += len(deliveries)
            intake.leases.taken(lease)
            self._scheduler.admit(intake, deliveries, fetch.passed)
        intake.window.fetched(fetch, len(deliveries), usable=intake.window.common_busy > busy)
        return len(deliveries)

    def _room(self, backlogged: Pool | None) -> int:
        """What the caps, the message limit and the ranks allow."""
        intake, scheduler = self.intake, self._scheduler
        if intake.closed or intake.fatal or scheduler.priority.outranks(intake.rank):
            return 0
        if intake.targets.has_route_keys and intake.targets.shared.counts[RETURNING]:
            return 0  # later messages of their keys would overtake them
        # A backlog leaves some of the caps to the other handlers.
        if intake.fullness >= (0.75 if backlogged and backlogged.busy else 1):
            intake.targets.flush()
            return 0
        room = intake.config.max_in_flight - len(intake.jobs)
        if (budget := scheduler.budget) == math.inf:
            return room
        for other in scheduler.intakes.values():
            if intake.rank is None or other.rank is None or other.rank <= intake.rank:
                budget -= other.count(COUNTING, READY)
            else:  # its share of the limit is ours for the taking
                budget += other.count(OFFERED)
        return min(room, int(budget))

    async def _wait_for_room(self) -> None:
        intake = self.intake
        if self._scheduler.priority.outranks(intake.rank):
            self._expect_more(True)  # it must have its look before a lower one goes on
        elif intake.rank is not None and len(intake.jobs) == intake.count(WAITING):
            self._expect_more(False)  # it is full of messages that wait
        with trio.move_on_at(self._next_review()):
            await intake.changed.wait()

    async def _wait_for_news(self, fetch: Fetch) -> None:
        intake = self.intake
        self._scheduler.changed.set()
        if self._scheduler.flush_when_dry:
            intake.targets.flush()
        if intake.closed or intake.fatal is not None:
            return
        with trio.move_on_at(self._next_review()) as intake.idle_wait:
            intake.awaits_room = bool(fetch.passed)
            await intake.broker.wait(intake.config.poll_interval, types_of(fetch.passed))

    # Backlogs and surplus

    def _next_review(self) -> float:
        intake, now = self.intake, trio.current_time()
        if (
            (not intake.ran_dry and intake.window.in_the_way())
            or (intake.broker.abilities.shares_work and intake.window.holds_extra())
            or self._is_crowded_out()
        ):
            self._review_at = min(self._review_at, now + REVIEW_SECONDS)
        elif not intake.jobs:
            self._review_at = math.inf
        return min(self._review_at, self.blockage.review(now))

    def _review(self) -> None:
        intake, window, now = self.intake, self.intake.window, trio.current_time()
        if now >= self._review_at:
            self._review_at = math.inf
            for pool in [] if intake.ran_dry else window.in_the_way():
                window.overflowed(pool)
            for pool in window.pools if intake.broker.abilities.shares_work else ():
                if surplus := pool.surplus(now):
                    window.overflowed(pool)
                    spare = (job for job in reversed(intake.jobs) if self._is_spare(job, pool))
                    self._hand_back(list(itertools.islice(spare, surplus))[::-1])
            if self._is_crowded_out():
                self._hand_back(list(filter(self._can_wait_in_broker, intake.jobs)))
        self._next_review()

    def _hand_back(self, jobs: list[Job]) -> None:
        if jobs:
            self.intake.ran_dry = False
            self._expect_more(True)
            self._scheduler.hand_back(self.intake, jobs)

    def _is_spare(self, job: Job, pool: Pool) -> bool:
        keyed = job.delivery.key is not None or job.route_key is not None
        return (
            job.pool is pool
            and PAUSED <= job.stage < RUNNING
            and (self.intake.broker.abilities.keeps_order or not keyed)
            and not self._scheduler.isolation.has_turn(job)
        )

    def _is_crowded_out(self) -> bool:
        """Whether a free handler gets nothing, because messages that wait fill the caps."""
        intake = self.intake
        if intake.fullness < 1 or not intake.broker.abilities.defers:
            return False
        return intake.targets.any_is_free() and any(map(self._can_wait_in_broker, intake.jobs))

    def _can_wait_in_broker(self, job: Job) -> bool:
        intake, key = self.intake, job.delivery.key
        if job.stage != WAITING or not job.in_lanes:
            return job in intake.timetable and intake.can_defer(job)
        if key is None or not intake.broker.abilities.keeps_order:
            return False
        return intake.lanes.first(key) is not job or (
            job in intake.timetable and intake.can_defer(job)
        )

    # Ranks

    def _expect_more(self, expected: bool) -> None:
        self.intake.expects_more = expected
        self._scheduler.review_rank(self.intake)
        if expected:
            self._expecting.unpark_all()

    async def watch_broker(self) -> None:
        """A broker that answers no fetch or ack must not starve the receivers below it."""
        while True:
            while not self.intake.expects_more:
                await self._expecting.park()
            answers, was_stuck = self._answers, self._only_waits_for_broker()
            await trio.sleep(PATIENCE_SECONDS)
            if was_stuck and answers == self._answers and self._only_waits_for_broker():
                self._expect_more(False)

    def _only_waits_for_broker(self) -> bool:
        outranked = self._scheduler.priority.outranks(self.intake.rank)
        return not outranked and not self.intake.count(READY, RUNNING)
