"""The programs in examples/web, under their real servers."""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import attrs
import psutil
import pytest

from nexus_trio import Producer
from tests.conftest import running
from tests.support.brokers import Redis
from tests.support.postgresql_server import PASSWORD, USER
from tests.support.processes import PATIENCE, Project, wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import accepts, free_port

EXAMPLES = Path(__file__).parents[2] / "examples/web"
SERVERS = {
    "fastapi": "uvicorn fastapi_app:app --host 127.0.0.1 --port {port} --log-level warning",
    "django": "gunicorn django_app:application --preload --workers 2 --bind 127.0.0.1:{port} "
    "--log-level warning --no-control-socket",
}
# gunicorn's workers leave their listening socket unclosed, which has no remote address.
EXPECTED = re.compile(r"^Service Unavailable: /orders/0$|laddr=\([^)]*\)>:?$")


@attrs.frozen
class OrderPlaced:
    order_id: int


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        project.env |= {"PYTHONPATH": str(EXAMPLES), "PYTHONWARNINGS": "error"}
        yield project


@pytest.fixture
def broker(tmp_path_factory, project):
    with running(RedisServer, tmp_path_factory) as server:
        broker = Redis(server)
        project.env["QUEUE"] = broker.dsn
        yield broker


@contextmanager
def serving(project, command):
    """Gives the process, and a function that places an order."""
    port = free_port()
    with (
        open(project.folder / "log", "w") as log,
        subprocess.Popen(
            [sys.executable, "-m", *command.format(port=port).split()],
            cwd=project.folder, env=project.env, stderr=log,
        ) as process,
    ):  # fmt: skip

        def order(number):
            with closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
                connection.request("POST", f"/orders/{number}")
                response = connection.getresponse()
                return response.status, json.load(response).get("message_id")

        try:
            wait_until(lambda: accepts(port) or process.poll(), "the server")
            yield process, order
        finally:
            process.terminate()
            process.wait(PATIENCE)
            print(project.read("log"))


def senders(process, port):
    """How many of a server's processes are connected to that port."""
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    return sum(any(c.raddr[1:] == (port,) for c in each.net_connections()) for each in family)


@pytest.mark.parametrize(("name", "processes"), [("fastapi", 1), ("django", 2)])
def test_a_restart_of_the_broker_fails_only_the_requests_made_during_it(
    project, broker, name, processes
):
    accepted = []

    def order_until_all_processes_have_sent():
        answers = list(threads.map(order, range(20)))
        assert {status for status, _ in answers} == {202}
        accepted.extend(id for _, id in answers)
        return senders(process, broker.server.port) == processes

    with serving(project, SERVERS[name]) as (process, order), ThreadPoolExecutor(4) as threads:
        wait_until(order_until_all_processes_have_sent)
        broker.server.stop()
        broker.server.start()
        wait_until(order_until_all_processes_have_sent)
        broker.server.stop()
        assert order(0) == (503, None)
        broker.server.start()
        wait_until(order_until_all_processes_have_sent)
    entries = broker.call("XRANGE", broker.stream, "-", "+")
    assert sorted(json.loads(fields[1])["nexus_id"] for _, fields in entries) == sorted(accepted)
    assert [line for line in project.read("log").splitlines() if not EXPECTED.search(line)] == []


def test_a_handler_that_uses_djangos_orm_outlasts_its_connections(project, postgresql):
    def ship(numbers):
        producer.send_many(map(OrderPlaced, numbers))
        wait_until(lambda: postgresql.sql(count) == [(numbers.stop,)] or process.poll())

    project.env |= {
        "PGHOST": "127.0.0.1", "PGPORT": str(postgresql.port), "PGUSER": USER,
        "PGPASSWORD": PASSWORD, "PGAPPNAME": "django_worker",
    }  # fmt: skip
    project.env["PYTHONWARNINGS"] += ",ignore::ResourceWarning"  # Django keeps them to the end
    postgresql.sql("CREATE TABLE shop_shipment (order_id bigint PRIMARY KEY)")
    count = "SELECT count(*) FROM shop_shipment"
    its_connections = "FROM pg_stat_activity WHERE application_name = 'django_worker'"
    with Producer(f"sqlite:///{project.folder}/queue.db") as producer:
        process = project.start("consume", "django_worker:worker", "--quiet", "--limit=80")
        ship(range(40))
        ended = postgresql.sql(f"SELECT pg_terminate_backend(pid) {its_connections}")
        assert 1 <= len(ended) <= 4  # each thread has kept its own
        wait_until(lambda: not postgresql.sql(f"SELECT pid {its_connections}"))
        ship(range(40, 80))
    assert (process.wait(PATIENCE), project.read("stderr")) == (0, "")  # no attempt has failed
