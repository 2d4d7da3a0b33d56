"""OpenTelemetry from the standard `OTEL_*` variables, for programs that set none up themselves."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import metrics, trace

from ..._util.errors import ConfigurationError

logger = logging.getLogger("nexus_trio.cli")

FLUSH_SECONDS = 3


@contextmanager
def telemetry_from_environment() -> Iterator[Callable[[], None]]:
    """Enter it after the user's import. Gives the function that flushes, as leaving does."""
    # The API's own providers do nothing. Any other is the user's.
    if _is_idle(trace.get_tracer_provider()) and (exporters := _exporters("traces")):
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        tracing = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for exporter in exporters:
            tracing.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(tracing)
    if _is_idle(metrics.get_meter_provider()) and (exporters := _exporters("metrics")):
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


def _is_idle(provider: object) -> bool:
    return type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


def _exporters(signal: str) -> list[Any]:
    """None unless asked for: by the exporter's name, or by an OTLP endpoint."""

    def otlp_setting(name: str) -> str | None:
        own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
        return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    variable = f"OTEL_{signal.upper()}_EXPORTER"
    names = os.environ.get(variable) or ("otlp" if otlp_setting("ENDPOINT") else "none")
    if names.strip() == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    from importlib.metadata import entry_points

    protocol = otlp_setting("PROTOCOL") or "http/protobuf"
    otlp = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(protocol, protocol)
    exporters = []
    for name in map(str.strip, names.split(",")):
        found = entry_points(
            group=f"opentelemetry_{signal}_exporter", name=otlp if name == "otlp" else name
        )
        if not found:
            what = f"OTLP over {protocol}" if name == "otlp" else f"{variable}={name}"
            raise ConfigurationError(
                f"no exporter is installed for {what}; nexus-trio[otlp] has http/protobuf and grpc"
            )
        exporters.append(next(iter(found)).load()())
    return exporters


_INSTANCE = str(uuid.uuid4())


def _resource() -> Any:
    """Each process counts from zero, so each must be an instance of its own."""
    from opentelemetry.sdk.resources import Resource

    resource = Resource.create()
    given = resource.attributes.get("service.instance.id")
    instance = f"{given}-{_INSTANCE[:8]}" if given else _INSTANCE
    return resource.merge(Resource({"service.instance.id": instance, "process.pid": os.getpid()}))
