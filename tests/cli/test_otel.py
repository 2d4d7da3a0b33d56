"""Telemetry from the `OTEL_*` variables, as a collector on loopback gets it."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SEND = ("send", "orders:worker", "OrderPlaced", '{"order_id": 1}')
TRACED = "with trace.get_tracer('app').start_as_current_span('ship'): note(1)"


class Collecting(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [span for scope in each.scope_spans for span in scope.spans]
        else:
            for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                for metric in (m for scope in each.scope_metrics for m in scope.metrics):
                    data = getattr(metric, metric.WhichOneof("data"))
                    self.server.points[metric.name] = data.data_points
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def no_outside_settings(project):
    project.env = {name: v for name, v in project.env.items() if not name.startswith("OTEL_")}
    project.env["no_proxy"] = "127.0.0.1"


@pytest.fixture
def collector(project, no_outside_settings):
    with HTTPServer(("127.0.0.1", 0), Collecting) as server:
        server.spans, server.points = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        project.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def attributes(item):
    return {each.key: each.value.string_value for each in item.attributes}


def test_one_trace_spans_the_producer_the_broker_and_the_handler(project, collector):
    project.app(TRACED, before="from opentelemetry import trace")
    project.run(*SEND)
    project.run("consume", "orders:worker", "--limit", "1")

    sent, received, own = sorted(collector.spans, key=lambda span: span.start_time_unix_nano)
    assert (sent.name, received.name, own.name) == ("messenger.send", "messenger.receive", "ship")
    assert sent.trace_id == received.trace_id == own.trace_id
    assert (received.parent_span_id, own.parent_span_id) == (sent.span_id, received.span_id)
    assert attributes(sent)["messaging.system"] == "sqlite"
    assert collector.points["nexus.messenger.worker.recycles"][0].as_int == 1


def test_the_metrics_arrive_with_the_conventions_attributes(project, collector):
    project.app("await trio.sleep(0.6); 1 / 0", args="retry=RetryPolicy(1, delay=0)")
    actor = """
        @attrs.frozen
        class Other: pass

        @worker.actor(Other)
        async def fragile(ctx):
            if not os.path.exists("notes"):
                raise ValueError(note("failed once"))
            async for _ in ctx: pass
    """
    project.write("orders.py", project.read("orders.py"), actor)
    project.fill(1)
    project.run("consume", "orders:worker", "--until-empty")

    points = collector.points
    for name in ["messages.in_flight", "lag", "messages.retried", "messages.parked"]:
        is_counter = name.endswith(("retried", "parked"))
        own = {"nexus.handler": "ship", "nexus.message.type": "OrderPlaced"} if is_counter else {}
        assert attributes(points[f"nexus.messenger.{name}"][0]) == {
            "messaging.system": "sqlite",
            "messaging.destination.name": "default",
            "nexus.endpoint": "default",
            **own,
        }
    assert points["nexus.messenger.messages.retried"][0].as_int == 1
    assert points["nexus.messenger.messages.parked"][0].as_int == 1
    [duration], [restarts] = points["messaging.process.duration"], points["nexus.actor.restarts"]
    assert (duration.count, duration.sum >= 1.2) == (2, True)
    assert {"messaging.system", "messaging.operation.name"} <= set(attributes(duration))
    assert (attributes(restarts), restarts.as_int) == ({"nexus.actor.path": "/user/fragile"}, 1)
    depths = [attributes(point) for point in points["nexus.actor.mailbox.depth"]]
    assert {"nexus.actor.path": "/user/ship"} in depths


def test_a_collector_that_never_answers_does_not_hold_up_the_exit(project):
    project.fill(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        project.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "600"
        assert "not exported" in project.run("consume", "orders:worker", "--limit", "1").stderr


def test_the_users_own_providers_are_left_alone(project, collector):
    own = """
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        metrics.set_meter_provider(MeterProvider())
    """
    project.app(before=own)
    project.fill(1)
    result = project.run("consume", "orders:worker", "--limit", "1")
    assert "messenger.receive" in result.stdout
    assert "Overriding" not in result.stderr
    assert (collector.spans, collector.points) == ([], {})


def test_with_nothing_set_the_sdk_is_not_imported(project):
    project.app("note('opentelemetry.sdk' in sys.modules)")
    project.fill(1)
    project.run("consume", "orders:worker", "--limit", "1")
    assert project.read("notes") == "False\n"


NOT_INSTALLED = "import importlib.metadata as m; m.entry_points = lambda **_: []"


@pytest.mark.parametrize(
    ("variable", "value", "before", "warning"),
    [
        ("TRACES_EXPORTER", "pigeon", "", "'pigeon': no such exporter is installed"),
        ("METRICS_EXPORTER", "prometheus", "", "use --health"),
        ("METRICS_EXPORTER", "NONE", "", None),
        ("TRACES_EXPORTER", " OTLP,", "", None),
        ("EXPORTER_OTLP_PROTOCOL", "http/json", "", "so http/protobuf is used"),
        ("SERVICE_NAME", "orders", NOT_INSTALLED, "install nexus-trio[otlp]"),
    ],
)
def test_a_setting_that_cannot_be_used_stops_no_worker(
    project, collector, variable, value, before, warning
):
    project.app(before=before)
    project.fill(1)
    project.env[f"OTEL_{variable}"] = value
    log = project.run("consume", "orders:worker", "--limit", "1").stderr
    assert project.handled() == [0]
    assert warning in log if warning else "WARNING" not in log
    assert bool(collector.spans) == (value not in ("pigeon", "orders"))


def test_the_span_of_a_failed_send_names_the_error_but_not_its_causes(project, collector):
    failing = """
        from nexus_trio.transports.sqlite.transport import SqliteTransport
        async def refuse(*args):
            raise TransportError("refused") from OSError("hunter" + "2")
        SqliteTransport._publish = refuse
    """
    project.app(before=failing)
    project.run(*SEND, code=1)
    [span] = collector.spans
    assert attributes(span)["error.type"] == "TransportError"
    assert "hunter2" not in str(span)
