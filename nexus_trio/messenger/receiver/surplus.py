"""Choosing the messages that are better off in the broker, though nobody has asked for them."""

from collections.abc import Hashable, Iterator

from .intake import Intake
from .job import Job
from .rules.stages import COUNTING, RUNNING, STANDING_BY, WAITING
from .rules.window import SURPLUS_SECONDS, Pool
from .scheduler import Scheduler


class Surplus:
    """Each choice looks at all that is held, so it is made only when the counts call for it."""

    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._scheduler = scheduler
        self._intake = intake
        self._abilities = intake.broker.abilities
        self._next_clearing = 0.0

    def may_arise(self) -> bool:
        overfull = any(pool.is_overfull for pool in self._intake.window.pools)
        can_share = overfull and self._abilities.shares_work
        return can_share or self._packed_can_return() or self._is_crowded_out()

    def choose(self, now: float) -> list[Job]:
        chosen: list[Job] = []
        window = self._intake.window
        for pool in window.pools if self._abilities.shares_work else ():
            if (done := pool.done_while_overfull(now)) is None:
                continue
            spare = self._spare(pool, now)
            if count := pool.surplus(len(spare), done):
                window.hands_back(pool)
                chosen += reversed(spare[:count])
        if self._packed_can_return() and self._intake.room_to_unpack <= 0:
            chosen += self._intake.packed
        if now >= self._next_clearing and self._is_crowded_out():
            waiting = [job for job in self._free_to_go() if self._can_wait_in_broker(job)]
            self._next_clearing = now if waiting else now + SURPLUS_SECONDS
            chosen += reversed(waiting)
        return chosen

    def _spare(self, pool: Pool, now: float) -> list[Job]:
        """What other workers could have, the newest first."""
        if pool.keyed and (pool.extra < 0 or now < self._intake.window.reaches_until):
            return []  # they were read ahead for a free slot, and would be read again
        spare = []
        for job in self._free_to_go():
            if pool.keyed and job.pool.keyed and job.stage == RUNNING:
                break  # likewise: to reach this one, all before it would be read again
            is_unstarted = job.pool is pool and job.stage < RUNNING and job.stage != COUNTING
            if is_unstarted and not self._must_retry_here(job) and self._can_return(job):
                spare.append(job)
        # Each such retry in line has let one new message in, and that one must get its turn.
        in_line = (
            job
            for job in self._intake.jobs
            if job.pool is pool and STANDING_BY <= job.stage < RUNNING
        )
        return spare[: max(len(spare) - sum(map(self._must_retry_here, in_line)), 0)]

    def _must_retry_here(self, job: Job) -> bool:
        """Handed back, it would come again before the messages that waited longer."""
        return job.has_waited and not self._intake.can_defer(job)

    def _can_return(self, job: Job) -> bool:
        if job.keys and not self._abilities.keeps_order:
            return False
        return not self._scheduler.isolation.concerns(job)

    def _packed_can_return(self) -> bool:
        intake = self._intake
        if not (intake.packed and self._abilities.shares_work):
            return False
        has_keys = any(job.delivery.key is not None for job in intake.packed)
        return self._abilities.keeps_order or not (has_keys or intake.targets.has_route_keys)

    def _is_crowded_out(self) -> bool:
        """Whether a free handler may get nothing, because messages that wait fill the caps."""
        intake = self._intake
        return intake.fullness >= 1 and self._abilities.defers and intake.targets.any_is_free()

    def _can_wait_in_broker(self, job: Job) -> bool:
        if job in self._intake.timetable:
            return self._intake.can_defer(job)
        is_behind = job.stage == WAITING and self._scheduler.lanes.is_behind(job)
        return is_behind and job.route_key is None and self._can_return(job)

    def _free_to_go(self) -> Iterator[Job]:
        """From the newest back, all but those that would take a message with two keys along.

        The broker knows only one of the two, and could give it back in another order.
        """
        pinned: set[Hashable] = set()
        for job in reversed(self._intake.jobs):
            if job.stage < RUNNING and (len(job.keys) > 1 or not pinned.isdisjoint(job.keys)):
                pinned.update(job.keys)
            else:
                yield job
