"""Tracers and meters that cost nothing until OpenTelemetry is set up."""

from functools import cache

from opentelemetry import metrics, trace


def is_set_up(provider: trace.TracerProvider | metrics.MeterProvider) -> bool:
    """Whether `provider` records anything. The API's own providers only stand in for one."""
    return not _is_of_the_api(type(provider))


@cache
def _is_of_the_api(cls: type) -> bool:
    package = cls.__module__.split(".")[:2]
    return package in (["opentelemetry", "trace"], ["opentelemetry", "metrics"])


def get_tracer(provider: trace.TracerProvider | None = None) -> trace.Tracer | None:
    """The tracer, or `None` while no provider is set: even no-op spans cost too much."""
    tracer = (provider or _global_provider()).get_tracer("nexus_trio")
    if isinstance(tracer, trace.ProxyTracer):
        return None
    return tracer if is_set_up(provider or trace.get_tracer_provider()) else None


@cache
def _global_provider() -> trace.TracerProvider:
    """It follows the global one. Asking for that at each send would read the environment."""
    trace.get_tracer_provider()  # this loads a provider that the environment names
    return trace.ProxyTracerProvider()


def get_meter(provider: metrics.MeterProvider | None) -> metrics.Meter:
    provider = provider or metrics.get_meter_provider()
    return provider.get_meter("nexus_trio") if is_set_up(provider) else _shared_meter(provider)


@cache
def _shared_meter(stand_in: metrics.MeterProvider) -> metrics.Meter:
    """Until a provider is set, the API keeps each meter and instrument that it is asked for."""
    meter = stand_in.get_meter("nexus_trio")
    for name in ("create_counter", "create_gauge", "create_histogram"):
        setattr(meter, name, cache(getattr(meter, name)))
    return meter
