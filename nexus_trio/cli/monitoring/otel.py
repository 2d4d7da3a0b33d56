"""OpenTelemetry from the standard `OTEL_*` variables, for programs that set none up themselves."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import metrics, trace

from ..._util.errors import ConfigurationError, describe
from ..._util.logs import Logger
from ..._util.otel import is_set_up

logger = Logger("nexus_trio.cli")

FLUSH_SECONDS = 3
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


@contextmanager
def telemetry_from_environment() -> Iterator[Callable[[], None]]:
    """Enter it after the user's import. Gives the function that flushes, as leaving does."""
    # The API's own providers do nothing. Any other is the user's.
    if not is_set_up(trace.get_tracer_provider()) and (exporters := _exporters("traces")):
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        tracing = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for exporter in exporters:
            tracing.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(tracing)
    if not is_set_up(metrics.get_meter_provider()) and (exporters := _exporters("metrics")):
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
        metrics.set_meter_provider(MeterProvider(readers, _resource(), shutdown_on_exit=False))
    try:
        yield _flush
    finally:
        _flush()


def _flush() -> None:
    """Side by side and for a bounded time: a collector that is away must not hold up a recycle."""
    providers: list[Any] = [trace.get_tracer_provider(), metrics.get_meter_provider()]
    threads = [
        threading.Thread(target=provider.force_flush, daemon=True)
        for provider in providers
        if hasattr(provider, "force_flush")
    ]
    deadline = time.monotonic() + FLUSH_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if any(thread.is_alive() for thread in threads):
        logger.warning("The last telemetry was not exported within %d s", FLUSH_SECONDS)


def _exporters(signal: str) -> list[Any]:
    """None unless asked for: by the exporter's name, or by an OTLP endpoint.

    A platform may set these variables for every program that it runs. So, as OpenTelemetry's
    specification asks, a value that cannot be used gets a warning and stops nothing.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    names = os.environ.get(variable) or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "")
    exporters = []
    for name in dict.fromkeys(map(str.strip, names.lower().split(","))):
        try:
            exporters += [] if name in ("", "none") else [_load_exporter(signal, name)]
        except Exception as error:
            reason = error if isinstance(error, ConfigurationError) else describe(error)
            logger.warning("No %s are exported to %r: %s", signal, name, reason)
    return exporters


def _load_exporter(signal: str, name: str) -> Any:
    from importlib.metadata import entry_points

    if name == "prometheus":  # its server would want one port in every worker process
        raise ConfigurationError("use --health, which serves /metrics for all workers")
    advice = f"no such exporter is installed; check OTEL_{signal.upper()}_EXPORTER"
    if name == "otlp":
        protocol = _otlp_setting(signal, "PROTOCOL").strip().lower() or "http/protobuf"
        if protocol not in _OTLP_EXPORTERS:
            logger.warning("OTLP over %r is not supported, so http/protobuf is used", protocol)
        name, advice = _OTLP_EXPORTERS.get(protocol, "otlp_proto_http"), "install nexus-trio[otlp]"
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    raise ConfigurationError(advice)


def _otlp_setting(signal: str, name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


_INSTANCE = str(uuid.uuid4())


def _resource() -> Any:
    """Each process counts from zero, so each must be an instance of its own."""
    from opentelemetry.sdk.resources import Resource

    resource = Resource.create()
    given = resource.attributes.get("service.instance.id")
    instance = f"{given}-{_INSTANCE[:8]}" if given else _INSTANCE
    return resource.merge(Resource({"service.instance.id": instance, "process.pid": os.getpid()}))
