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

from ..tracing import NEXUS_HEADER, read_trace_context

_STANDARD = re.compile(
    r"ParentBased\{root:TraceIdRatioBased\{([\d.e-]+)\},"
    r"remoteParentSampled:AlwaysOnSampler,remoteParentNotSampled:AlwaysOffSampler,.*"
)
_UNSAMPLED_PARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-0[02]")
_LOW_BITS = 2**64 - 1  # what the ratio is taken of
_EMPTY = Context()


class ShortCut:
    def __init__(self, tracer: Any, ratio: float) -> None:
        self._bound = round(ratio * 2**64)
        self._ids = tracer.id_generator
        self._drawn: int | None = None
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
        if "traceparent" in headers or NEXUS_HEADER in headers:
            if "baggage" in headers or not _UNSAMPLED_PARENT.fullmatch(
                str(headers.get("traceparent"))
            ):
                return None
            return trace.set_span_in_context(_Unsampled(0, headers), _EMPTY)
        trace_id = self._ids.generate_trace_id()
        if trace_id & _LOW_BITS >= self._bound:
            return trace.set_span_in_context(_Unsampled(trace_id, headers), _EMPTY)
        self._drawn = trace_id
        return None

    # As the tracer's id generator

    def generate_trace_id(self) -> int:
        drawn, self._drawn = self._drawn, None
        return drawn or int(self._ids.generate_trace_id())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ids, name)


class _Unsampled(trace.NonRecordingSpan):
    """Tells the handler's own spans and sends that their trace is not sampled."""

    def __init__(self, trace_id: int, headers: Mapping[str, Any]) -> None:
        self._trace_id = trace_id
        self._headers = headers
        self._made: trace.SpanContext | None = None

    def get_span_context(self) -> trace.SpanContext:
        if self._made is None:
            stamp = read_trace_context(self._headers)
            parent = trace.get_current_span(stamp.extract() if stamp else _EMPTY).get_span_context()
            self._made = trace.SpanContext(
                self._trace_id or parent.trace_id, random.getrandbits(64) or 1, is_remote=False,
                trace_state=parent.trace_state,
            )  # fmt: skip
        return self._made

    def __repr__(self) -> str:
        return f"NonRecordingSpan({self.get_span_context()!r})"
