"""A short cut past the SDK for messages that its sampler would drop.

The SDK takes as long to make a span that nobody will see as we take to handle a message. For the
standard ratio sampler the answer is plain beforehand, so the ids are made only if asked for.
"""

import copy
import random
import re
from collections.abc import Mapping
from typing import Any, Self

from opentelemetry import trace
from opentelemetry.context import Context

from ...actors.hands import taken_ahead
from ..tracing import NEXUS_HEADER, propagated_headers, read_trace_context
from .job import Job, jobs_in_hand

_STANDARD = re.compile(
    r"ParentBased\{root:TraceIdRatioBased\{([\d.e-]+)\},"
    r"remoteParentSampled:AlwaysOnSampler,remoteParentNotSampled:AlwaysOffSampler,.*"
)
_UNSAMPLED_PARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-0[02]")
_LOW_BITS = 2**64 - 1  # what the ratio is taken of
_EMPTY = Context()


class QuickSampler:
    def __init__(self, tracer: Any, ratio: float) -> None:
        self._bound = round(ratio * 2**64)
        self._ids = tracer.id_generator
        self._drawn: int | None = None
        self._last_untraced: object = None  # most messages share their headers with the last
        #: Uses the trace id that was drawn here, so that its sampler comes to the same decision.
        self.tracer = copy.copy(tracer)
        self.tracer.id_generator = self

    @classmethod
    def of(cls, tracer: Any) -> Self | None:
        sampler = getattr(tracer, "sampler", None)
        match = sampler and _STANDARD.fullmatch(sampler.get_description())
        return cls(tracer, float(match[1])) if match else None

    def unsampled(self, headers: Mapping[str, Any]) -> Context | None:
        """The context to handle the message in, or `None` if it needs a real span."""
        if headers is not self._last_untraced:
            if (carrier := propagated_headers(headers)) or NEXUS_HEADER in headers:
                return _under_unsampled_parent(carrier, headers)
            self._last_untraced = headers
        if (draw := random.getrandbits(64)) >= self._bound:
            return _NO_PARENT
        self._drawn = draw
        return None

    # As the tracer's id generator

    def generate_trace_id(self) -> int:
        drawn, self._drawn = self._drawn, None
        trace_id = int(self._ids.generate_trace_id())
        return trace_id if drawn is None else trace_id & ~_LOW_BITS | drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ids, name)


class _Unsampled(trace.NonRecordingSpan):
    """Tells the handler's own spans and sends that their trace is not sampled."""

    def __init__(self, headers: Mapping[str, Any]) -> None:
        self._headers = headers
        self._made: trace.SpanContext | None = None

    def get_span_context(self) -> trace.SpanContext:
        self._made = self._made or _make_ids(self._headers)
        return self._made

    def __repr__(self) -> str:
        return f"NonRecordingSpan({self.get_span_context()!r})"


class _UnsampledRoot(_Unsampled):
    """One serves all messages that came with no trace. Each keeps its own ids, once it has any."""

    def get_span_context(self) -> trace.SpanContext:
        ahead = taken_ahead.get()
        for job in [ahead] if isinstance(ahead, Job) else jobs_in_hand()[:1]:
            job.unsampled_ids = job.unsampled_ids or _make_ids({})
            return job.unsampled_ids
        return _make_ids({})


def _under_unsampled_parent(
    carrier: Mapping[str, str], headers: Mapping[str, Any]
) -> Context | None:
    is_plain = carrier.keys() <= {"traceparent", "tracestate"}
    if is_plain and _UNSAMPLED_PARENT.fullmatch(carrier.get("traceparent", "")):
        return trace.set_span_in_context(_Unsampled(headers), _EMPTY)
    return None


def _make_ids(headers: Mapping[str, Any]) -> trace.SpanContext:
    stamp = read_trace_context(headers)
    parent = trace.get_current_span(stamp.extract() if stamp else _EMPTY).get_span_context()
    trace_id = parent.trace_id or random.getrandbits(128) or 1
    return trace.SpanContext(
        trace_id, random.getrandbits(64) or 1, is_remote=False, trace_state=parent.trace_state
    )


_NO_PARENT = trace.set_span_in_context(_UnsampledRoot({}), _EMPTY)
