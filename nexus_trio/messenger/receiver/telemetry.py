"""A receiver's spans and counters. Counters are added to by the batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context

from ..._util.errors import describe
from ...actors.mailbox import EnqueueResult
from ...actors.system import ActorSystem
from ..tracing import read_trace_context
from .sampling import ShortCut

if TYPE_CHECKING:
    from .held import Held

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
    def __init__(self, system: ActorSystem, attributes: Mapping[str, str]) -> None:
        self._system = system
        self.attributes = dict(attributes)
        self._counters = {
            name: system.meter.create_counter(f"nexus.messenger.{name}", "{message}", description)
            for name, description in COUNTERS.items()
        }
        self.totals = dict.fromkeys(COUNTERS, 0)
        self.tracer: trace.Tracer | None = None
        self._short_cut: ShortCut | None = None
        self.refresh()

    def refresh(self) -> None:
        """Notice a provider that was set after the start."""
        if self.tracer is None and (tracer := self._system.tracer) is not None:
            self._short_cut = ShortCut.of(tracer)
            self.tracer = self._short_cut.tracer if self._short_cut else tracer

    def count(self, name: str, amount: int = 1) -> None:
        if amount:
            self.totals[name] += amount
            self._counters[name].add(amount, self.attributes)

    def open_span(self, held: Held) -> None:
        if self.tracer is None:
            return
        delivery = held.delivery
        if self._short_cut is not None:
            held.context = self._short_cut.unsampled(delivery.headers)
            if held.context is not None:
                return
        stamp = read_trace_context(delivery.headers)
        parent = Context() if stamp is None else stamp.extract()
        held.span = span = self.tracer.start_span(
            "messenger.receive", parent, trace.SpanKind.CONSUMER, self.attributes
        )
        if span.is_recording():
            span.set_attributes(
                {
                    "messaging.operation.name": "process",
                    "messaging.operation.type": "process",
                    "messaging.message.id": str(delivery.id),
                    "nexus.message.type": type(held.message).__name__,
                    "nexus.messenger.attempt": delivery.attempts + 1,
                }
            )
        held.context = trace.set_span_in_context(span, parent)

    def close_span(self, held: Held, outcome: str, error: BaseException | None = None) -> None:
        span, held.span, held.context = held.span, None, None
        if span is None:
            return
        if span.is_recording():
            span.set_attribute("nexus.messenger.outcome", outcome)
            if error is not None:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR, describe(error))
        span.end()

    def refused(self, held: Held, result: EnqueueResult) -> None:
        self.close_span(held, result.value)
        self.count(f"enqueue.{result.value}")
