"""Trace context in message headers."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import attrs
import msgspec
from opentelemetry import trace
from opentelemetry.context import Context

from .._util.errors import describe
from .._util.otel import get_tracer

NEXUS_HEADER = "X-Nexus-Trace-Context"
_W3C_HEADERS = ("traceparent", "tracestate", "baggage")


@attrs.frozen
class TraceContextStamp:
    """The trace that a message was sent in, as an OpenTelemetry carrier."""

    carrier: Mapping[str, str]

    def extract(self) -> Context:
        from opentelemetry import propagate  # slow to import, and only tracing needs it

        return propagate.extract(self.carrier, Context())


def read_trace_context(headers: Mapping[str, Any]) -> TraceContextStamp | None:
    if isinstance(headers.get("traceparent"), str):
        return TraceContextStamp(
            {name: headers[name] for name in _W3C_HEADERS if isinstance(headers.get(name), str)}
        )
    if NEXUS_HEADER not in headers:
        return None
    try:
        return TraceContextStamp(msgspec.json.decode(headers[NEXUS_HEADER], type=dict[str, str]))
    except (msgspec.DecodeError, TypeError, UnicodeError):
        return None  # a broken trace is no reason to refuse the message


def sending_span(attributes: Mapping[str, str], count: int) -> AbstractContextManager[object]:
    """A producer's span, if the global provider is set. A transport belongs to no actor system."""
    if (tracer := get_tracer()) is None:
        return nullcontext()
    own = {"messaging.operation.name": "send", "messaging.operation.type": "send"}
    batch = {"messaging.batch.message_count": count} if count != 1 else {}
    return _producing(tracer, {**attributes, **own, **batch})


@contextmanager
def _producing(tracer: trace.Tracer, attributes: Mapping[str, Any]) -> Iterator[None]:
    # A recorded exception has its causes, and a broker's client may quote the DSN in those.
    with tracer.start_as_current_span(
        "messenger.send", kind=trace.SpanKind.PRODUCER, attributes=attributes,
        record_exception=False, set_status_on_exception=False,
    ) as span:  # fmt: skip
        try:
            yield
        except Exception as error:
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR, describe(error))
            raise


def trace_headers() -> dict[str, str]:
    """The headers that carry the current trace on, in both the W3C's form and Nexus's."""
    if not trace.get_current_span().get_span_context().is_valid:
        return {}
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return {**carrier, NEXUS_HEADER: msgspec.json.encode(carrier).decode()}
