"""Trace context in message headers."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from typing import Any

import attrs
import msgspec
from opentelemetry import trace
from opentelemetry.context import Context, get_current
from opentelemetry.propagators.textmap import Getter

from .._util.errors import describe
from .._util.otel import get_tracer

NEXUS_HEADER = "X-Nexus-Trace-Context"
_W3C_HEADERS = ("traceparent", "tracestate", "baggage")
# What the B3, Jaeger and OpenTracing propagators read, beyond the fields that they declare.
_PREFIXES = ("x-b3-", "uberctx-", "ot-baggage-")


@attrs.frozen
class TraceContextStamp:
    """The trace that a message was sent in, as an OpenTelemetry carrier."""

    carrier: Mapping[str, str]

    def extract(self) -> Context:
        context: Context = _propagate().extract(self.carrier, Context(), _AnyCase())
        return context


class _AnyCase(Getter[Mapping[str, str]]):
    def get(self, carrier: Mapping[str, str], key: str) -> list[str] | None:
        return [value for name, value in carrier.items() if name.lower() == key.lower()] or None

    def keys(self, carrier: Mapping[str, str]) -> list[str]:
        return list(carrier)


@cache
def _propagate() -> Any:
    from opentelemetry import propagate  # slow to import, and only tracing needs it

    return propagate


@lru_cache(maxsize=1)
def _fields_of(propagator: Any) -> frozenset[str]:
    return frozenset(map(str.lower, (*_W3C_HEADERS, "b3", *propagator.fields)))


def propagated_headers(headers: Mapping[str, Any]) -> dict[str, str]:
    """Those that the program's propagators may read, with their names in lower case."""
    fields = _fields_of(_propagate().get_global_textmap())
    return {
        lower: value
        for name, value in headers.items()
        if ((lower := name.lower()) in fields or lower.startswith(_PREFIXES))
        and isinstance(value, str)
    }


def read_trace_context(headers: Mapping[str, Any]) -> TraceContextStamp | None:
    carrier = propagated_headers(headers)
    if "traceparent" not in carrier and NEXUS_HEADER in headers:
        # A broken trace is no reason to refuse the message.
        with suppress(msgspec.DecodeError, TypeError, UnicodeError):
            carrier = msgspec.json.decode(headers[NEXUS_HEADER], type=dict[str, str]) | carrier
    return TraceContextStamp(carrier) if carrier else None


def sending_span(attributes: Mapping[str, str], count: int) -> AbstractContextManager[object]:
    """A producer's span, if the global provider is set. A transport belongs to no actor system."""
    if (tracer := get_tracer()) is None:
        return nullcontext()
    own = {"messaging.operation.name": "send", "messaging.operation.type": "send"}
    batch = {"messaging.batch.message_count": count} if count != 1 else {}
    return _span(tracer, "messenger.send", trace.SpanKind.PRODUCER, {**attributes, **own, **batch})


def asking_span(attributes: Mapping[str, str]) -> AbstractContextManager[object]:
    """It goes around the send and the wait for the reply."""
    if (tracer := get_tracer()) is None:
        return nullcontext()
    return _span(tracer, "messenger.ask", trace.SpanKind.CLIENT, attributes)


@contextmanager
def _span(
    tracer: trace.Tracer, name: str, kind: trace.SpanKind, attributes: Mapping[str, Any]
) -> Iterator[None]:
    # A recorded exception has its causes, and a broker's client may quote the DSN in those.
    with tracer.start_as_current_span(
        name, kind=kind, attributes=attributes,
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
    carrier: dict[str, str] = {}
    if get_current():  # baggage travels even without a span
        _propagate().inject(carrier)
    return {**carrier, NEXUS_HEADER: msgspec.json.encode(carrier).decode()} if carrier else {}
