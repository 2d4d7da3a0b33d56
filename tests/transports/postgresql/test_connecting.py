"""DSNs, TLS and PgBouncer."""

import socket
import traceback

import pytest
import trio

from nexus_trio import ConfigurationError, TransportError, open_transport
from tests.conftest import running
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    SERIALIZER,
    Note,
    Postgresql,
    notes,
    numbers,
    take,
)
from tests.support.fleet import Fleet
from tests.support.postgresql_server import QuickPostgresqlServer
from tests.support.processes import Project
from tests.support.servers import Certificates, free_port


async def round_trip(dsn):
    async with open_transport(dsn, SERIALIZER) as transport:
        await transport.send(Note(1))
        await transport.ack(taken := await take(transport, 1))
    return numbers(taken)


async def test_libpqs_ways_to_name_a_server_all_work(broker, monkeypatch):
    server, rest = broker.server, f"schema={broker.schema}"
    login = "postgres:postgres@"
    assert await round_trip(f"postgres://{login}{server.address}?{rest}") == [1]
    assert await round_trip(
        f"postgresql://{login}/?host={server.home}&port={server.port}&{rest}"
    ) == [1]
    assert await round_trip(
        f"postgresql://{login}127.0.0.1:{free_port()},{server.address}?{rest}"
    ) == [1]
    for name, value in {"HOST": "127.0.0.1", "PORT": server.port, "PASSWORD": "postgres"}.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    assert await round_trip(f"postgresql://postgres@?{rest}") == [1]


@pytest.mark.parametrize(
    ("dsn", "kind", "words"),
    [
        ("postgres:sesame@ADDRESS", TransportError, "password authentication failed"),
        ("postgres:postgres@ADDRESS/nothing", TransportError, '"nothing" does not exist'),
        ("postgres:sesame%zz@ADDRESS", ConfigurationError, "write % as %25"),
        ("postgres:open@sesame@ADDRESS", ConfigurationError, "write @ as %40"),
        ("postgres:sesame?x@ADDRESS", ConfigurationError, r"write \? as %3F"),
        ("postgres:sesame/x@ADDRESS", ConfigurationError, "write / as %2F"),
        ("postgres:sesame", ConfigurationError, "expected postgresql://user"),
        ("ADDRESS?password=open&sesame", ConfigurationError, "no option"),
        ("ADDRESS?qeue=a", ConfigurationError, "no option 'qeue'.*queue.*sslmode"),
        ("ADDRESS?sslmode=maybe", ConfigurationError, "sslmode"),
        ("ADDRESS?connect_timeout=soon", ConfigurationError, "connect_timeout"),
        ("ADDRESS?queue=a%00", ConfigurationError, "queue is wrong"),
        (f"ADDRESS?schema={'s' * 64}", ConfigurationError, "at most 63 bytes"),
    ],
)
async def test_a_wrong_dsn_says_why_and_hides_the_password(postgresql, dsn, kind, words):
    with pytest.raises(kind, match=words) as raised:
        await round_trip(f"postgresql://{dsn.replace('ADDRESS', postgresql.address)}")
    assert "sesame" not in "".join(traceback.format_exception(raised.value, limit=0))


async def test_an_idle_connection_is_kept_alive_through_firewalls(transport):
    descriptor = transport.session._sending_link._connection.fileno()
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as same:
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        assert same.getsockopt(socket.IPPROTO_TCP, idle) == 60


async def test_tls_checks_the_servers_certificate(tmp_path_factory, tmp_path, postgresql):
    def secure(folder):
        return QuickPostgresqlServer(folder, tls=True)

    with running(secure, tmp_path_factory) as server:
        dsn = f"{server.url}?sslmode=verify-full&sslrootcert="
        async with open_transport(f"{dsn}{server.certificates.ca_file}", SERIALIZER) as transport:
            await transport.send(Note(1, "x" * 2**20))
            assert numbers(await take(transport, 1)) == [1]
            ours = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = %s"
            assert server.sql(f"SELECT DISTINCT ssl FROM {ours}", "nexus-trio") == [(True,)]
        with pytest.raises(TransportError, match="certificate verify failed"):
            await round_trip(f"{dsn}{Certificates(tmp_path).ca_file}")
    with pytest.raises(TransportError, match="does not support SSL"):
        await round_trip(f"{postgresql.url}?sslmode=require")


def test_workers_behind_pgbouncer_keep_order_and_leave_nothing_on_its_connections(
    pgbouncer, tmp_path
):
    with Project(tmp_path) as project:
        dsn = Postgresql(pgbouncer).dsn_with_lease(1)
        work = "await trio.sleep(0.002)"
        fleet = Fleet(project, dsn, keys=20, work=work, options="concurrency=4")
        workers = [fleet.add() for _ in range(3)]
        fleet.send(3000)
        fleet.wait_working(workers[0])
        fleet.kill(workers[0])
        fleet.wait_for(3000)
        fleet.stop(*workers[1:])
        tally = fleet.tally()
        assert (tally.lost, tally.out_of_order, "ERROR" in fleet.log) == (0, 0, False)
    left = """SELECT pg_listening_channels() UNION SELECT name FROM pg_prepared_statements
        UNION SELECT name FROM pg_settings WHERE source = 'session'
            AND name NOT IN ('application_name', 'client_encoding')
        UNION SELECT name FROM pg_cursors WHERE name <> ''
        UNION SELECT ticket FROM current_setting('nexus_trio.ticket', true) AS ticket
            WHERE ticket <> ''
        UNION SELECT locktype FROM pg_locks WHERE locktype = 'advisory'"""
    assert [pgbouncer.sql(left) for _ in range(8)] == [[]] * 8


async def test_behind_pgbouncer_a_waiting_worker_polls(pgbouncer):
    broker = Postgresql(pgbouncer)

    async def send():
        await trio.sleep(0.3)
        async with broker.open() as sender:
            await sender.send_many(notes(1))

    async with broker.open() as transport, trio.open_nursery() as nursery:
        assert not await transport.get(1, PLENTY)
        nursery.start_soon(send)
        with trio.fail_after(PATIENCE):
            await transport.wait(0.1)
        assert numbers(await transport.get(1, PLENTY)) == [0]
