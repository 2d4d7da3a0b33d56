"""Servers that restart, crash, freeze and fail over."""

from contextlib import ExitStack, suppress

import pytest
import trio

from nexus_trio import Endpoint, TransportError, Worker
from nexus_trio.transports.postgresql import link
from tests.conftest import running
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    Note,
    Postgresql,
    assert_counts,
    notes,
    numbers,
    take,
)
from tests.support.messages import Order, orders
from tests.support.postgresql_server import PgBouncer, QuickPostgresqlServer
from tests.support.proxy import Proxy
from tests.support.workers import send, started, until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def slow_to_flush(folder):
        """Nothing reaches the disk unless somebody waits for it."""
        return QuickPostgresqlServer(folder, wal_writer_delay="10s", max_prepared_transactions=2)

    with running(slow_to_flush, tmp_path_factory) as server:
        yield server


@pytest.fixture
def broker(server):
    return Postgresql(server)


async def patiently(call, *arguments):
    with trio.fail_after(PATIENCE):
        while True:
            with suppress(TransportError):
                return await call(*arguments)
            await trio.sleep(0.05)


def recording(dsn, handled):
    worker = Worker(Endpoint(dsn))

    @worker.handler
    async def work(order: Order):
        handled.append(order.id)

    return worker


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_worker_goes_on_after_a_restart(broker, server, end):
    handled = []
    async with started(worker := recording(broker.dsn, handled)) as handle:
        await send(worker, orders(1))
        await until(lambda: handled)
        getattr(server, end)()
        await until(lambda: not handle.health().ready)
        server.start()
        await send(worker, [Order(1)])
        await until(lambda: handled == [0, 1] and handle.health().ready)


@pytest.mark.parametrize("last", ["get", "ack", "defer"])
async def test_what_a_call_has_confirmed_survives_a_crash(broker, server, transport, last):
    await transport.send(Note(1), key="a")
    [delivery] = await take(transport, 1)
    delivery.delay = 3600
    if last != "get":
        await getattr(transport, last)([delivery])
    server.kill()
    server.start()
    await assert_counts(transport, in_flight=int(last == "get"), delayed=int(last == "defer"))


async def test_ids_that_a_crash_gives_out_again_are_found_through_a_pooler(
    server, tmp_path_factory
):
    with running(PgBouncer, tmp_path_factory, server) as bouncer:
        broker = Postgresql(bouncer)
        async with broker.open() as transport:
            assert not await transport.get(1, PLENTY)
            with ExitStack() as stack:
                db = server.connect()
                stack.callback(db.close)
                db.execute(
                    f"SELECT nextval('{broker.schema}.nexus_ids') FROM generate_series(1, 99)"
                )
                db.rollback()
                assert not await transport.get(1, PLENTY)
                assert not await transport.get(1, PLENTY)
                server.kill()
            server.start()
            await patiently(transport.send_many, notes(200))
            assert numbers(await patiently(transport.get, 200, PLENTY)) == list(range(200))


async def test_a_prepared_transaction_can_send(broker, transport):
    with broker.connect() as db:
        db.tpc_begin("orders")
        db.execute("""SELECT nexus_send('default', 'Note', '{"number": 1}')""")
        db.tpc_prepare()
        await transport.send(Note(2))
        assert numbers(await transport.get(10, PLENTY)) == [2]
        assert not await transport.get(10, PLENTY)
        db.tpc_commit()
    assert numbers(await transport.get(10, PLENTY)) == [1]


async def test_a_frozen_server_fails_calls_in_time_and_strands_nothing(
    broker, server, transport, monkeypatch
):
    await transport.send(Note(1))
    await transport.prepare()
    monkeypatch.setattr(link, "ANSWER_SECONDS", 0.3)
    server.freeze()
    try:
        with pytest.raises(TransportError, match="no answer for"):
            await transport.get(1, PLENTY)
        monkeypatch.undo()
        with trio.move_on_after(0.1) as scope:
            await transport.send(Note(2))
        assert scope.cancelled_caught
    finally:
        monkeypatch.undo()
        server.thaw()
    with trio.fail_after(20):  # which is less than the lease
        [delivery] = await patiently(take, transport, 1)
    assert (numbers([delivery]), delivery.suspect) == ([1], False)


async def test_a_poll_notices_a_frozen_server(server, transport, monkeypatch):
    assert not await transport.get(1, PLENTY)
    monkeypatch.setattr(link, "ANSWER_SECONDS", 0.1)
    server.freeze()
    try:
        with trio.fail_after(PATIENCE), pytest.raises(TransportError, match="no answer for"):
            await transport.wait(0.01)
    finally:
        monkeypatch.undo()
        server.thaw()
    await transport.send(Note(1))
    assert numbers(await take(transport, 1)) == [1]


async def test_closing_does_not_wait_for_a_frozen_server(broker, server, caplog, monkeypatch):
    monkeypatch.setattr(link, "ANSWER_SECONDS", 2 * PATIENCE)
    try:
        async with broker.open() as transport:
            await transport.send(Note(1))
            held = await take(transport, 1)
            server.freeze()
            for call in transport.ack(held), transport.get(1, PLENTY), transport.send(Note(2)):
                with trio.move_on_after(0.05):
                    await call
            began = trio.current_time()
        assert trio.current_time() - began < PATIENCE / 4
    finally:
        server.thaw()
    assert "comes back when its lease ends" in caplog.text


async def test_a_worker_that_stops_reading_a_large_fetch_holds_up_nobody(broker, server, transport):
    await transport.send_many([Note(n, "x" * 2**23) for n in range(3)])
    await transport.send(Note(7))
    with Proxy(server.port) as proxy:
        async with broker.open(port=proxy.port) as slow, trio.open_nursery() as nursery:
            await slow.prepare()
            proxy.bandwidth = 100_000
            nursery.start_soon(slow.get, 3, PLENTY)
            await assert_counts(transport, ready=1, in_flight=3)
            with trio.fail_after(PATIENCE):  # the large ones would take four minutes
                assert not await transport.ack(await take(transport, 1))
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize("way", ["several hosts", "one address", "a pooler"])
async def test_a_worker_that_a_failover_leaves_on_a_standby_says_so_and_recovers(
    tmp_path_factory, way
):
    handled = []
    with ExitStack() as stack:
        primary = stack.enter_context(running(QuickPostgresqlServer, tmp_path_factory))
        await send(recording(primary.url, handled), orders(1))

        def following(folder):
            return QuickPostgresqlServer(folder, primary=primary)

        standby = stack.enter_context(running(following, tmp_path_factory))
        address = proxy = stack.enter_context(Proxy(primary.port))
        if way == "a pooler":
            address = stack.enter_context(running(PgBouncer, tmp_path_factory, proxy))
        hosts = (
            f"{standby.address},{primary.address}" if way == "several hosts" else address.address
        )
        worker = recording(primary.url.replace(primary.address, hosts), handled)
        async with started(worker) as handle:
            await until(lambda: primary.sql("SELECT count(*) FROM nexus_messages") == [(0,)])
            proxy.target = standby.port
            primary.stop()
            await until(lambda: "read-only" in (handle.health().reason or ""))
            assert not handle.health().ready
            standby.promote()
            await send(recording(standby.url, handled), [Order(1)])
            await until(lambda: handled == [0, 1])
