"""What a receiver tells the world: spans, counters, events and log lines."""

import logging
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context

from ..._util.errors import describe, printable
from ..._util.logs import Logger, duration
from ..._util.throttle import ThrottledLog
from ...actors.events import EventListener
from ...actors.mailbox import EnqueueResult
from ...actors.reporting import Reporter
from ..envelope import UnknownMessage
from ..errors import MessageError, UnknownTypeError
from ..events import (
    MessageConsumed,
    MessageDeadLettered,
    MessageParked,
    MessageRejected,
    MessageRetried,
)
from ..tracing import read_trace_context
from ..type_names import type_name
from .job import Job
from .sampling import QuickSampler
from .targets import Labels

logger = Logger("nexus_trio.messenger")

_PREFIX = "nexus.messenger."
COUNTERS = {
    "messages.consumed": "Messages acked after delivery",
    "messages.rejected": "Unroutable or undecodable messages that were parked",
    "messages.dead_lettered": "Unroutable messages sent to dead letters",
    "messages.retried": "Attempts that will be followed by another",
    "messages.parked": "Messages parked after their last attempt",
    "messages.released": "Messages handed back to the broker",
    "replies.sent": "Replies stored for the sender of an ask",
    "enqueue.backpressured": "Offers refused by a full mailbox",
    "enqueue.dropped": "Offers refused by a mailbox that is closed, or full and dropping",
    "settlements.dropped": "Settlements that came after the lease was lost",
}
#: These count messages that have no handler, or whose handler is beside the point.
_UNLABELLED = ("messages.rejected", "messages.dead_lettered", "settlements.dropped", "replies.sent")
_NO_LABELS: Labels = (None, None)
_LABELS = operator.attrgetter("destination.labels")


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
        self._totals = Counter(dict.fromkeys([(name, _NO_LABELS) for name in _UNLABELLED], 0))
        self.log = ThrottledLog(logger, "message failures")
        self.broker_log = ThrottledLog(logger, "broker errors")
        self.tracer: trace.Tracer | None = None
        self._quick_sampler: QuickSampler | None = None
        self.refresh()

    def refresh(self) -> None:
        """Notice a provider that was set after the start."""
        if self.tracer is None and (tracer := self._reporter.tracer) is not None:
            self._quick_sampler = QuickSampler.of(tracer)
            self.tracer = self._quick_sampler.tracer if self._quick_sampler else tracer

    def expect(self, routes: Iterable[Labels]) -> None:
        """Their series begin at zero, or a rate would miss the first count."""
        for labels in routes:
            self._totals.update({(name, labels): 0 for name in COUNTERS if name not in _UNLABELLED})

    def counters(self) -> list[tuple[str, str, Mapping[str, str], int]]:
        return [
            (_PREFIX + name, COUNTERS[name], self._attributes_of(labels), total)
            for (name, labels), total in self._totals.items()
        ]

    def _count(self, name: str, labels: Labels = _NO_LABELS, amount: int = 1) -> None:
        if amount:
            self._totals[name, labels] += amount
            self._counters[name].add(amount, self._attributes_of(labels))

    def _count_each(self, name: str, labels: Iterable[Labels]) -> None:
        every = list(labels)
        alike = every and every.count(every[0]) == len(every)  # far quicker than hashing each
        for each, amount in ({every[0]: len(every)} if alike else Counter(every)).items():
            self._count(name, each, amount)

    def _attributes_of(self, labels: Labels) -> Mapping[str, str]:
        named = zip(("nexus.handler", "nexus.message.type"), labels, strict=True)
        return self.attributes | {name: value for name, value in named if value is not None}

    # Spans

    def open_span(self, job: Job) -> None:
        if self.tracer is None:
            return
        delivery = job.delivery
        if self._quick_sampler is not None:
            job.context = self._quick_sampler.unsampled(delivery.headers)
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
        self._count(f"enqueue.{result.value}", job.destination.labels)

    def unreadable(self, job: Job, error: Exception, wait: float | None) -> None:
        """`wait` is `None` if it is parked."""
        if wait is None:
            self._log(logging.WARNING, job, "is parked unhandled: %s", describe(error), error=error)
        else:
            self._log(
                logging.WARNING, job, "cannot be read, and will be retried in %s: %s",
                duration(wait), describe(error), error=error,
            )  # fmt: skip
        self.open_span(job)
        if wait is None:
            self.close_span(job, "rejected", error)
        else:  # a new error, since the frames of the first would keep the whole fetch alive
            kind = UnknownTypeError if isinstance(error, UnknownTypeError) else MessageError
            self.retried(job, kind(describe(error)), wait)

    def attempt_failed(self, job: Job, error: BaseException, wait: float | None) -> None:
        """`wait` is `None` if that was the last attempt."""
        self._log(
            logging.ERROR if wait is None else logging.WARNING, job,
            "failed on attempt %d of %d, and %s: %s",
            job.delivery.attempts, job.destination.retry.max_retries + 1,
            "is parked" if wait is None else f"will be retried in {duration(wait)}",
            describe(error), error=error,
        )  # fmt: skip
        if wait is None:
            self.close_span(job, "failed", error)

    def retried(self, job: Job, error: BaseException, wait: float) -> None:
        self.close_span(job, "retried", error)
        self._count("messages.retried", job.labels)
        self._emit(MessageRetried(job.message, error, job.delivery.attempts, wait, job.envelope))

    def isolating(self, job: Job) -> None:
        self._log(
            logging.WARNING, job,
            "was held in repeated crashes. Isolating suspects: they run apart from each other "
            "while other messages go on",
        )  # fmt: skip

    def runs_alone(self, job: Job) -> None:
        self._log(logging.WARNING, job, "runs alone, and is parked if the process dies again")

    def killed_the_process(self, job: Job, reason: str) -> None:
        self._log(logging.ERROR, job, "is parked: %s", reason)
        self.open_span(job)
        self.close_span(job, "failed")

    def warn(self, job: Job, text: str) -> None:
        self._log(logging.WARNING, job, "%s", text)

    def _log(
        self, level: int, job: Job, text: str, *args: object, error: BaseException | None = None
    ) -> None:
        message, (handler, name) = job.message, job.labels
        if isinstance(message, UnknownMessage):
            subject, name = "Message", message.type and printable(str(message.type)[:200])
        else:
            subject, name = type(message).__name__, type_name(type(message))
        message_id = printable(job.envelope.message_id)
        fields = {"message_id": message_id, "message_type": name, "handler": handler}
        self.log.log(
            level, "%s %s " + text, subject, job.delivery.id, *args, error=error, fields=fields
        )

    # What the broker confirmed

    def consumed(self, jobs: Sequence[Job]) -> None:
        self._count_each("messages.consumed", map(_LABELS, jobs))
        if self._listener is not None or self._reporter.listener is not None:
            for job in jobs:
                event = MessageConsumed(job.message, job.destination.adapter.target.path)
                self._reporter.emit(event, self._listener)

    def released(self, jobs: Sequence[Job]) -> None:
        self._count_each("messages.released", (job.labels for job in jobs))

    def dead_lettered(self, jobs: Sequence[Job]) -> None:
        self._count("messages.dead_lettered", amount=len(jobs))
        for job in jobs:
            self._emit(MessageDeadLettered(job.message))

    def parked(self, jobs: Sequence[Job]) -> None:
        self._count_each("messages.parked", map(_LABELS, jobs))
        for job in jobs:
            history, attempts = job.ensure_history(), job.delivery.attempts
            assert history.failure is not None
            text = history.failure.error
            self._emit(MessageParked(job.message, text, attempts, history.error, job.envelope))

    def rejected(self, jobs: Sequence[Job]) -> None:
        self._count("messages.rejected", amount=len(jobs))
        for job in jobs:
            self._emit(MessageRejected(job.message))

    def replied(self, count: int) -> None:
        self._count("replies.sent", amount=count)

    def settled_too_late(self, count: int) -> None:
        self._count("settlements.dropped", amount=count)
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
