"""Recomputing all that the scheduler counts from the stages of its messages."""

from collections import Counter

import trio

from nexus_trio.messenger.receiver.rules.stages import DONE, OFFERED, READY, STANDING_BY, WAITING


class Auditor(trio.abc.Instrument):
    """Checks after every step of every task. It notes faults, since Trio would only log them."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.faults = []

    def after_task_step(self, task):
        self.faults = self.faults or [f"after {task.name}: {f}" for f in audit(self._scheduler)]


def audit(scheduler):
    everything = [job for intake in scheduler.intakes.values() for job in intake.jobs]
    if Counter(scheduler._line) != Counter(job for job in everything if job.stage == READY):
        yield "the line is not what is ready"
    if scheduler.budget < 0:
        yield "more have started than the message limit allows"
    for intake in scheduler.intakes.values():
        stages = Counter((job.pool, job.stage) for job in intake.jobs)
        for pool in intake.targets.pools:
            if pool.counts[:DONE] != [stages[pool, stage] for stage in range(DONE)]:
                yield f"the counts {pool.counts} are not those of the stages"
        if intake.bytes != sum(job.delivery.size for job in intake.jobs):
            yield "the bytes do not add up"
        if intake.packed != [j for j in intake.jobs if j.stage == WAITING and not j.is_decoded]:
            yield "the packed messages are not those that wait unread"
        if set(intake.standing_by) != {job for job in intake.jobs if job.stage == STANDING_BY}:
            yield "the paused messages are not those in that stage"
        if len(intake.timetable) != sum(job in intake.timetable for job in intake.jobs):
            yield "the timetable has a message that is no longer held"
        for job in intake.jobs:
            if job.stage <= OFFERED and job.blockers != _blockers(scheduler, intake, job):
                yield f"{job.message} counts {job.blockers} blockers"
            if job.stage == WAITING and not job.blockers and job not in intake.packed:
                yield f"{job.message} waits for nothing"
            if STANDING_BY <= job.stage <= OFFERED and job.blockers:
                yield f"{job.message} does not wait for its blockers"


def _blockers(scheduler, intake, job):
    behind = sum(scheduler.lanes.first(key) is not job for key in job.keys)
    isolation = scheduler.isolation
    awaits_turn = isolation.concerns(job) and not isolation.has_turn(job)
    return behind + (job in intake.timetable) + awaits_turn
