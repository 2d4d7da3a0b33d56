"""`--health` on real processes and brokers, memory shares and JSON logs."""

import importlib
import json
import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from nexus_trio import Health, HealthState
from nexus_trio.cli.monitoring.reports import Phase, Report
from nexus_trio.cli.monitoring.status import ServiceStatus
from nexus_trio.cli.running.container import available_memory
from tests.support.brokers import Kafka, Postgresql, Rabbit, Redis
from tests.support.fleet import Fleet
from tests.support.monitoring import Probe
from tests.support.processes import wait_until
from tests.support.redis_server import RedisServer

FLEET = ("--processes", "2")
ALONE_OR_NOT = pytest.mark.parametrize("mode", [(), FLEET], ids=["alone", "processes"])


@pytest.fixture
def probe():
    return Probe()


@ALONE_OR_NOT
def test_the_probes_follow_a_worker_from_its_start_to_its_stop(project, probe, mode):
    lifespan = """
        @contextlib.asynccontextmanager
        async def lifespan():
            await wait_for("enter")
            yield
    """
    project.app('note(1); await wait_for("finish")', before=lifespan, args="lifespan=lifespan")
    process = project.start("consume", "orders:worker", *probe.options, *mode)
    probe.wait_for("starting")
    assert probe.codes() == (200, 503)
    project.write("enter")
    probe.wait_for("idle")
    assert (probe.codes(), probe.get("/other")[0]) == ((200, 200), 404)
    project.fill(1)
    probe.wait_for("working")
    process.terminate()
    probe.wait_for("stopping")
    assert probe.codes() == (200, 503)
    project.write("finish")
    assert process.wait(60) == 0


@pytest.mark.parametrize("mode", [(), ("--processes", "1")], ids=["alone", "processes"])
def test_a_blocked_loop_is_not_live_until_it_runs_again(project, probe, mode):
    sooner = "import nexus_trio.cli.running.reporter as r; r.STALLED_SECONDS = 1"
    project.app('while not os.path.exists("go"): time.sleep(0.01)', before=sooner)
    project.fill(1)
    project.start("consume", "orders:worker", *probe.options, *mode)
    assert "the loop is blocked" in probe.wait_for("stalled")["reason"]
    assert probe.codes() == (503, 503)
    project.write("go")
    probe.wait_for("idle")


def test_clients_that_never_finish_their_request_keep_no_probe_out(project, probe):
    project.app()
    project.start("consume", "orders:worker", *probe.options)
    probe.wait_for("idle")
    with ExitStack() as stack:
        for _ in range(100):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", probe.port)))
            slow.sendall(b"G")
        assert [probe.get("/livez")[0] for _ in range(8)] == [200] * 8


def test_a_port_that_is_taken_is_a_clear_error(project, probe):
    project.start("consume", "orders:worker", *probe.options)
    probe.wait_for("idle")
    assert (
        "already in use" in project.run("consume", "orders:worker", *probe.options, code=1).stderr
    )


# Never alive and silently idle


def consuming(project, probe, dsn, *options):
    fleet = Fleet(project, dsn)
    fleet.add(*probe.options, *options)
    assert_consumes(fleet, probe)
    return fleet


def assert_consumes(fleet, probe):
    fleet.send(3)
    fleet.wait_for(fleet.sent)
    probe.wait_for("idle")


def assert_silence_is_reported(server, fleet, probe):
    server.signal(signal.SIGSTOP)
    try:
        assert "default: cannot" in probe.wait_for("broker_away")["reason"]
        assert probe.codes() == (200, 503)
    finally:
        server.signal(signal.SIGCONT)
    assert_consumes(fleet, probe)


@ALONE_OR_NOT
@pytest.mark.parametrize("pattern", ["q.db", "q.db*"])
def test_consuming_resumes_when_the_sqlite_file_is_deleted(project, probe, pattern, mode):
    fleet = consuming(project, probe, f"sqlite:///{project.folder}/q.db", *mode)
    wait_until(lambda: fleet.log.count("Consuming") == (2 if mode else 1))
    for file in sorted(project.folder.glob(pattern), reverse=True):
        file.unlink()
    assert_consumes(fleet, probe)
    assert "deleted or replaced" in fleet.log


def test_what_is_sent_before_the_worker_notices_the_deletion_is_handled(project):
    project.fill(50)
    process = project.start("consume", "orders:worker")
    wait_until(lambda: len(project.handled()) == 50 and project.counts().in_flight == 0)
    process.send_signal(signal.SIGSTOP)
    (project.folder / "orders.db").unlink()  # its -wal and -shm stay, and are still open
    project.run("send", "orders:worker", "OrderPlaced", '{"order_id": 77}')
    process.send_signal(signal.SIGCONT)
    project.wait_for("notes", "77")
    assert project.handled() == [*range(50), 77]


def test_a_message_of_a_deleted_sqlite_file_does_not_settle_its_namesake(project):
    project.app('note(order.order_id); await wait_for("go")')
    project.fill(1)
    project.start("consume", "orders:worker")
    project.wait_for("notes", "0")
    for file in project.folder.glob("orders.db*"):
        file.unlink()
    project.run("send", "orders:worker", "OrderPlaced", '{"order_id": 7}')
    project.write("go")
    project.wait_for("notes", "7")
    assert project.handled() == [0, 7]


def test_consuming_resumes_when_postgresql_loses_its_tables_or_goes_silent(
    project, probe, postgresql
):
    broker = Postgresql(postgresql)
    fleet = consuming(project, probe, broker.dsn)
    broker.sql(f"DROP SCHEMA {broker.schema} CASCADE")
    assert_consumes(fleet, probe)
    assert_silence_is_reported(postgresql, fleet, probe)


def test_consuming_resumes_when_redis_restarts_empty_or_loses_the_stream(
    project, probe, redis_server, tmp_path_factory
):
    with RedisServer(tmp_path_factory.mktemp("redis"), persistent=False) as server:
        broker = Redis(server)
        fleet = consuming(project, probe, broker.dsn)
        server.kill()
        assert "default: cannot" in probe.wait_for("broker_away")["reason"]
        server.start()
        assert_consumes(fleet, probe)
        server.call("DEL", broker.stream)
        assert_consumes(fleet, probe)


def test_consuming_resumes_when_rabbitmq_loses_the_queue_or_goes_silent(project, probe, rabbitmq):
    broker = Rabbit(rabbitmq)
    fleet = consuming(project, probe, f"{broker.dsn}?heartbeat=1")
    rabbitmq.control("delete_queue", broker.queue)
    assert_consumes(fleet, probe)
    assert_silence_is_reported(rabbitmq, fleet, probe)


def test_consuming_resumes_when_kafka_goes_silent(project, probe, kafka):
    dsn = f"{Kafka(kafka).dsn_with_lease(2)}&request_timeout_ms=4000"
    assert_silence_is_reported(kafka, consuming(project, probe, dsn), probe)


# A share of the memory

V1, V2 = "memory/{}/memory.limit_in_bytes", "{}/memory.max"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {V2.format("."): 1000}, 1000),
        ("0::/a/b", {V2.format("a/b"): "max", V2.format("a"): 2000, V2.format("c"): 1}, 2000),
        ("0::/a", {V2.format("a"): "max"}, None),
        ("5:cpu:/c\n4:memory:/a:b\n0::/", {V1.format("a:b"): 3000, V1.format("c"): 1}, 3000),
        ("4:memory:/docker/abc", {V1.format("."): 4000}, 4000),  # mounted as the root
        ("4:memory:/", {V1.format("."): 9223372036854771712}, None),
        ("0::/a", {V2.format("a"): 5000, "a/memory.high": 4500}, 4500),
        ("0::/a", {V2.format("a"): 5000, "a/memory.high": "max"}, 5000),
        ("4:memory:/pod/abc", {"memory/memory.stat": "rss 1\nhierarchical_memory_limit 60"}, 60),
        (None, {}, None),
    ],
)
def test_the_memory_is_the_tightest_limit_around_us(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, text in {**files, **({"proc/self/cgroup": groups} if groups else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_memory(tmp_path) == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(("mode", "expected"), [((), 800), (FLEET, 400)])
def test_a_share_is_split_among_the_processes(cli, monkeypatch, mode, expected):
    consume, limits = importlib.import_module("nexus_trio.cli.consume"), []
    monkeypatch.setattr(consume, "available_memory", lambda: 1000)
    monkeypatch.setattr(consume, "_run", lambda settings: limits.append(settings.memory_limit) or 0)
    cli("consume", "orders:worker", "--memory-limit", "80%", *mode)
    assert limits == [expected]
    assert "between 0% and 100%" in cli("consume", "orders:worker", "-m", "101%", code=2).output


# JSON logs


def json_log(project, *options, code=0):
    result = project.run("consume", "orders:worker", "--log-format", "json", *options, code=code)
    return [json.loads(line) for line in result.stderr.splitlines()]


@ALONE_OR_NOT
def test_every_line_is_json_with_warnings_and_tracebacks(project, mode):
    body = r"import warnings; warnings.warn('old'); raise ValueError('a\nb \x1b')"
    project.app(body, args="retry=RetryPolicy(0)")
    project.fill(1)
    records = json_log(project, "--until-empty", *mode)
    assert all({"time", "level", "logger", "pid", "message"} <= set(each) for each in records)
    assert any("ValueError: a\nb \x1b" in each.get("traceback", "") for each in records)
    assert any("UserWarning: old" in each["message"] for each in records)


def test_a_fatal_error_is_json_too(project):
    project.app(before="1 / 0")
    [record] = json_log(project, code=1)
    assert "ZeroDivisionError" in record["traceback"]


def test_a_forced_exit_is_json_too(project):
    project.app(
        before="""
        import threading, nexus_trio.cli.running.deadline as d
        d.CLEAN_UP_SECONDS = 0.2
        threading.Thread(target=time.sleep, args=[60]).start()
        """
    )
    assert "Ended by force" in json_log(project, "--until-empty", code=3)[-1]["message"]


@pytest.mark.parametrize("state", HealthState)
def test_the_probes_can_report_every_state(state):
    service = ServiceStatus(alone=True)
    service.update(1, Report(Phase.CONSUMING, Health(state)))
    assert service.health().state is state
