"""Getting a meter, in a process that may open thousands of actor systems."""

from functools import cache

from opentelemetry import metrics


def get_meter(provider: metrics.MeterProvider | None) -> metrics.Meter:
    provider = provider or metrics.get_meter_provider()
    if type(provider).__module__.startswith("opentelemetry.metrics."):
        return _shared_meter(provider)
    return provider.get_meter("nexus_trio")


@cache
def _shared_meter(stand_in: metrics.MeterProvider) -> metrics.Meter:
    """Until a provider is set, the API keeps each meter and instrument that it is asked for."""
    meter = stand_in.get_meter("nexus_trio")
    for name in ("create_counter", "create_gauge", "create_histogram"):
        setattr(meter, name, cache(getattr(meter, name)))
    return meter
