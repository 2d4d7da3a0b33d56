"""Receivers that act as one worker, and the view of them from outside."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import attrs
import trio

from ..._util.checks import require
from ..asks import Ask
from ..envelope import Envelope
from ..pauses import Paused
from ..transport import Receiver
from ..type_names import type_name
from .fetcher import Fetcher
from .job import jobs_in_hand
from .rules.stages import OFFERED, RUNNING
from .scheduler import Scheduler


@attrs.frozen
class ReceiverStatistics:
    """Totals since the start, apart from `in_flight`: what is held now, waiting or not."""

    processed: int
    in_flight: int
    failed_attempts: int
    parked: int


@attrs.frozen
class ReceiverStatus:
    """One receiver, at one moment."""

    receiver: Receiver
    attributes: Mapping[str, str]
    #: The name, description, attributes and total of each series.
    counters: Sequence[tuple[str, str, Mapping[str, str], int]]
    in_flight: int
    #: What is wrong with its broker.
    trouble: str | None
    #: What keeps it from fetching while a handler is free.
    blocked: str | None
    paused: Paused


class ReceiverGroup:
    """Receivers that act as one worker.

    Together they process exactly `message_limit` messages, start none once `failure_limit`
    attempts have failed, keep the order of route keys, and isolate the suspects of a crash. With
    `flush_when_dry`, a batch stops waiting to fill as soon as the broker has no more.
    """

    def __init__(
        self,
        message_limit: int | None = None,
        failure_limit: int | None = None,
        *,
        flush_when_dry: bool = False,
    ) -> None:
        for name, limit in [("message_limit", message_limit), ("failure_limit", failure_limit)]:
            if limit is not None:
                require(name, limit, at_least=1, whole=True)
        self.scheduler = Scheduler(message_limit, failure_limit, flush_when_dry=flush_when_dry)
        #: Of past members too, whose totals still count.
        self.fetchers: list[Fetcher] = []

    def statistics(self) -> ReceiverStatistics:
        scheduler = self.scheduler
        in_flight = sum(len(intake.jobs) for intake in list(scheduler.intakes.values()))
        return ReceiverStatistics(
            scheduler.processed, in_flight, scheduler.failed_attempts, scheduler.parked
        )

    def status(self) -> list[ReceiverStatus]:
        return [
            ReceiverStatus(
                (intake := fetcher.intake).broker.receiver,
                intake.telemetry.attributes,
                intake.telemetry.counters(),
                len(intake.jobs),
                intake.broker.trouble(),
                fetcher.blockage.reason(trio.current_time()),
                intake.paused,
            )
            for fetcher in self.fetchers
        ]

    def seconds_without_progress(self) -> float:
        """For how long messages have been with their targets, and none has come to an end."""
        is_out = self.scheduler.count(OFFERED, RUNNING)
        return trio.current_time() - self.scheduler.progressed_at if is_out else 0

    def running(self) -> list[Envelope]:
        """The messages that actors have started. Any thread may ask."""
        jobs = [job for each in list(self.scheduler.intakes.values()) for job in list(each.jobs)]
        return [job.envelope for job in jobs if job.stage == RUNNING]

    @property
    def fetched(self) -> int:
        return sum(fetcher.fetched for fetcher in self.fetchers)

    async def wait_idle(self) -> None:
        """Wait until no receiver holds a message, and the last fetch of each found none."""
        await trio.lowlevel.checkpoint()
        intakes = self.scheduler.intakes.values()
        while not intakes or not all(each.supply.ran_dry and not each.jobs for each in intakes):
            await self.scheduler.changed.wait()

    async def wait_fetched(self, since: int) -> None:
        """Wait until `fetched` is more than `since`."""
        while self.fetched <= since:
            await self.scheduler.changed.wait()

    # For an actor that runs handlers. `task` is the one whose loop has the messages in hand.

    def in_hand(self, task: trio.lowlevel.Task | None = None) -> list[Envelope]:
        return [job.envelope for job in jobs_in_hand(task)]

    def may_start(self) -> bool:
        """Whether the messages in hand are still this worker's, after a wait."""
        return all(map(self.scheduler.may_begin, jobs_in_hand()))

    def reply(self, value: object) -> None:
        """To the sender of the message in hand, if it waits for one."""
        for job in jobs_in_hand():
            self.scheduler.reply(job, value)

    def warn_of_those_that_failed(self, text: str) -> None:
        """Log `text` about each message in hand that an earlier call has failed with."""
        for job in jobs_in_hand():
            has_failed = job.delivery.attempts or (job.history and job.history.has_failed)
            if has_failed and (intake := self.scheduler.intakes.get(job.intake_number)):
                intake.telemetry.warn(job, text)

    @contextmanager
    def making_way(self, receiver: Receiver, ask: Ask) -> Iterator[None]:
        """A running call waits for that question, so no rank, limit or suspect may hold it back."""
        with ExitStack() as undo:
            for intake in self.scheduler.intakes.values():
                if intake.broker.receiver is receiver:
                    intake.awaited[ask.id] = type_name(type(ask.question.messages[0]))
                    undo.callback(intake.awaited.pop, ask.id)
                    self.scheduler.priority.awaited.append(intake.rank)
                    undo.callback(self.scheduler.priority.awaited.remove, intake.rank)
                    intake.timer.set()
            yield

    def report_stuck(self, task: trio.lowlevel.Task) -> None:
        """The call does not end, and the process will be ended for it. That uses an attempt."""
        # Of a batch, nobody knows which message is to blame. They come back as suspects.
        if len(jobs := jobs_in_hand(task)) == 1:
            self.scheduler.record_stuck(jobs[0])
