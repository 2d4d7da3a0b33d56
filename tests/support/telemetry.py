"""The real OpenTelemetry SDK, recording in memory. It sets no global provider."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Recording:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        #: Keyword arguments for `open_actor_system`.
        self.providers = {"tracer_provider": traces, "meter_provider": meters}
        self.tracer = traces.get_tracer("tests")

    def spans(self, name="messenger.receive"):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]

    def outcomes(self):
        return [span.attributes["nexus.messenger.outcome"] for span in self.spans()]

    def metrics(self):
        data = self._reader.get_metrics_data()
        return {
            metric.name: metric
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def counts(self, prefix="nexus.messenger."):
        """The totals of the counters whose names begin with `prefix`, by the rest of the name."""
        return {
            name.removeprefix(prefix): sum(point.value for point in metric.data.data_points)
            for name, metric in self.metrics().items()
            if name.startswith(prefix)
        }
