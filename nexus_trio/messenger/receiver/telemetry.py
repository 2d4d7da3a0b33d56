"""What a receiver tells the world: spans, counters, events and log lines."""

import logging
from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context

from ..._util.errors import describe
from ..._util.throttle import ThrottledLog
from ...actors.events import EventListener
from ...actors.mailbox import EnqueueResult
from ...actors.reporting import Reporter
from ..events import (
    MessageConsumed,
    MessageDeadLettered,
    MessageParked,
    MessageRejected,
    MessageRetried,
)
from ..tracing import read_trace_context
from .job import Job
from .sampling import ShortCut

logger = logging.getLogger("nexus_trio.messenger")

_PREFIX = "nexus.messenger."
COUNTERS = {
    "messages.consumed": "Messages acked after delivery",
    "messages.rejected": "Unroutable or undecodable messages that were parked",
    "messages.dead_lettered": "Unroutable messages sent to dead letters",
    "messages.retried": "Attempts that will be followed by another",
    "messages.parked": "Messages parked after their last attempt",
    "messages.released": "Messages handed back to the broker",
    "enqueue.backpressured": "Offers refused by a full mailbox",
    "enqueue.dropped": "Offers refused by a mailbox that is closed, or full and dropping",
    "settlements.dropped": "Settlements that came after the lease was lost",
}


class Telemetry:
    """Counters are added to by the batch."""

    def __init__(
        self, reporter: Reporter, attributes: Mapping[str, str], listener: EventListener | None
    ) -> None:
        self._reporter = reporter
        self._listener = listener
        self.attributes = dict(attributes)
        self._counters = {
            name: reporter.meter.create_counter(_PREFIX + name, "{message}", description)
            for name, description in COUNTERS.items()
        }
        self._totals = dict.fromkeys(COUNTERS, 0)
        self.log = ThrottledLog(logger, "message failures")
        self.broker_log = ThrottledLog(logger, "broker errors")
        self.tracer: trace.Tracer | None = None
        self._short_cut: ShortCut | None = None
        self.refresh()

    def refresh(self) -> None:
        """Notice a provider that was set after the start."""
        if self.tracer is None and (tracer := self._reporter.tracer) is not None:
            self._short_cut = ShortCut.of(tracer)
            self.tracer = self._short_cut.tracer if self._short_cut else tracer

    def count(self, name: str, amount: int = 1) -> None:
        if amount:
            self._totals[name] += amount
            self._counters[name].add(amount, self.attributes)

    def counters(self) -> list[tuple[str, str, int]]:
        return [(_PREFIX + name, COUNTERS[name], total) for name, total in self._totals.items()]

    # Spans

    def open_span(self, job: Job) -> None:
        if self.tracer is None:
            return
        delivery = job.delivery
        if self._short_cut is not None:
            job.context = self._short_cut.unsampled(delivery.headers)
            if job.context is not None:
                return
        stamp = read_trace_context(delivery.headers)
        parent = Context() if stamp is None else stamp.extract()
        job.span = span = self.tracer.start_span(
            "messenger.receive", parent, trace.SpanKind.CONSUMER, self.attributes
        )
        if span.is_recording():
            span.set_attributes(
                {
                    "messaging.operation.name": "process",
                    "messaging.operation.type": "process",
                    "messaging.message.id": str(delivery.id),
                    "nexus.message.type": type(job.message).__name__,
                    "nexus.messenger.attempt": delivery.attempts + 1,
                }
            )
        job.context = trace.set_span_in_context(span, parent)

    def close_span(self, job: Job, outcome: str, error: BaseException | None = None) -> None:
        span, job.span, job.context = job.span, None, None
        if span is None:
            return
        if span.is_recording():
            span.set_attribute("nexus.messenger.outcome", outcome)
            if error is not None:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR, describe(error))
        span.end()

    # What happened to one message

    def refused(self, job: Job, result: EnqueueResult) -> None:
        self.close_span(job, result.value)
        self.count(f"enqueue.{result.value}")

    def unreadable(self, job: Job, error: Exception) -> None:
        self.log.log(
            logging.WARNING, "Message %s is parked unhandled: %s", job.delivery.id, describe(error),
            error=error,
        )  # fmt: skip
        self.open_span(job)
        self.close_span(job, "rejected", error)

    def attempt_failed(self, job: Job, error: BaseException, wait: float | None) -> None:
        """`wait` is `None` if that was the last attempt."""
        self.log.log(
            logging.ERROR if wait is None else logging.WARNING,
            "%s %s failed on attempt %d of %d, and %s: %s",
            type(job.message).__name__, job.delivery.id, job.delivery.attempts,
            job.destination.retry.max_retries + 1,
            "is parked" if wait is None else f"is retried in {wait:.3g} s", describe(error),
            error=error,
        )  # fmt: skip
        if wait is None:
            self.close_span(job, "failed", error)

    def retried(self, job: Job, error: BaseException, wait: float) -> None:
        self.close_span(job, "retried", error)
        self.count("messages.retried")
        self._emit(MessageRetried(job.message, error, job.delivery.attempts, wait))

    def isolating(self, job: Job) -> None:
        self.log.log(
            logging.WARNING,
            "Isolating suspects, such as %s %s: they were held in repeated crashes, and run apart "
            "from each other while other messages go on",
            type(job.message).__name__, job.delivery.id,
        )  # fmt: skip

    def runs_alone(self, job: Job) -> None:
        self.log.log(
            logging.WARNING, "%s %s runs alone, and is parked if the process dies again",
            type(job.message).__name__, job.delivery.id,
        )  # fmt: skip

    def killed_the_process(self, job: Job, reason: str) -> None:
        self.log.log(
            logging.ERROR, "%s %s is parked: %s",
            type(job.message).__name__, job.delivery.id, reason,
        )  # fmt: skip
        self.open_span(job)
        self.close_span(job, "failed")

    # What the broker confirmed

    def consumed(self, jobs: Sequence[Job]) -> None:
        self.count("messages.consumed", len(jobs))
        if self._listener is not None or self._reporter.listener is not None:
            for job in jobs:
                event = MessageConsumed(job.message, job.destination.adapter.target.path)
                self._reporter.emit(event, self._listener)

    def dead_lettered(self, jobs: Sequence[Job]) -> None:
        self.count("messages.dead_lettered", len(jobs))
        for job in jobs:
            self._emit(MessageDeadLettered(job.message))

    def parked(self, jobs: Sequence[Job]) -> None:
        self.count("messages.parked", len(jobs))
        for job in jobs:
            failure = job.ensure_history().failure
            assert failure is not None
            self._emit(MessageParked(job.message, failure.error, job.delivery.attempts))

    def rejected(self, jobs: Sequence[Job]) -> None:
        self.count("messages.rejected", len(jobs))
        for job in jobs:
            self._emit(MessageRejected(job.message))

    def settled_too_late(self, count: int) -> None:
        self.count("settlements.dropped", count)
        self.broker_log.log(
            logging.WARNING, "%d message(s) were no longer ours to settle, and may be repeated",
            count,
        )  # fmt: skip

    def leases_lost(self, count: int) -> None:
        self.broker_log.log(logging.WARNING, "The lease on %d message(s) was lost", count)

    def finish(self, path: str, unsettled: int) -> None:
        self.broker_log.flush()
        self.log.flush()
        if unsettled:
            logger.warning(
                "%s stopped with %d message(s) unsettled; the broker will deliver them again",
                path, unsettled,
            )  # fmt: skip

    def _emit(self, event: object) -> None:
        self._reporter.emit(event, self._listener)
