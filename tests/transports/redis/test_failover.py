"""A primary that is replaced by its replica, behind one address or under Sentinel."""

from contextlib import ExitStack, suppress

import pytest
import trio
import trio.testing

from nexus_trio import Failure, TransportError, open_transport
from nexus_trio.transports.redis import replication
from tests.support.brokers import PLENTY, SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.fleet import Fleet, Tally
from tests.support.processes import Project, wait_until
from tests.support.redis_server import (
    PASSWORD,
    SERVICE,
    USER,
    Pair,
    RedisServer,
    SentinelServer,
    new_folder,
)
from tests.support.workers import until


@pytest.fixture
def folder(redis_server, tmp_path_factory):
    """`redis_server` skips the test if there is no Redis."""
    return tmp_path_factory.mktemp("redis")


@pytest.fixture
def pair(folder):
    with Pair(folder, persistent=False) as pair:
        pair.dsn = f"redis://{pair.front.address}/jobs/workers"
        yield pair


def connect(dsn, **options):
    return open_transport(dsn, SERIALIZER, options=options)


def wait_replicated(pair):
    pair.primary.call("SET", "mark", 1)
    wait_until(lambda: pair.replica.call("GET", "mark"), "the replica")


def stop_replicating(pair):
    """The replica has all that was written so far, and gets nothing more."""
    wait_replicated(pair)
    pair.between.delay = 3600


def lose_primary(pair):
    pair.primary.kill()
    pair.front.cut()  # or its threads may pass the hang-up on only after the next call has begun
    pair.fail_over()


# Behind one address


async def test_calls_leave_a_primary_that_has_become_a_replica(pair):
    async with connect(pair.dsn) as transport:
        await transport.send(Note(1))
        held = await take(transport, 1)
        wait_replicated(pair)
        pair.fail_over()
        pair.rejoin()
        await transport.send(Note(2))
        with trio.fail_after(10):
            while held:
                with suppress(TransportError):
                    assert not await transport.ack(held)
                    held = []
        assert numbers(await transport.get(5, PLENTY)) == [2]


def test_an_idle_worker_leaves_a_demoted_primary_that_hears_of_nothing(pair, tmp_path):
    with Project(tmp_path) as project:
        pair.replica.promote()  # so that the worker has no replica to miss
        fleet = Fleet(project, f"{pair.dsn}?redeliver_timeout=999")
        fleet.send(1)
        fleet.add()
        fleet.wait_for(1)
        wait_until(lambda: not pair.primary.call("XLEN", "jobs"), "the ack")
        pair.fail_over()
        pair.replica.call("REPLICAOF", "127.0.0.1", pair.replica.secure_port)  # it never syncs
        fleet.send(10)
        fleet.wait_for(11)
        assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)


async def test_a_wait_hears_news_though_its_connection_sat_out_the_failover(pair):
    pair.replica.promote()
    async with connect(pair.dsn, redeliver_timeout=999) as transport:
        await transport.prepare()
        with trio.move_on_after(0.2):
            await transport.wait(0.01)
        wait_until(lambda: pair.primary.info()["blocked_clients"] == "0", "its read to end")
        pair.fail_over()
        pair.replica.call("REPLICAOF", "127.0.0.1", pair.replica.secure_port)  # it never syncs
        with trio.fail_after(20):
            await transport.wait(0.01)
            assert not await transport.get(1, PLENTY)
            pair.primary.call("XADD", "jobs", "*", "body", "news")
            await transport.wait(0.01)
        assert len(await transport.get(1, PLENTY)) == 1


async def test_a_consumer_leaves_an_old_primary_that_nobody_demotes(pair, monkeypatch):
    monkeypatch.setattr(replication, "_WATCH_SECONDS", 0.05)
    async with connect(pair.dsn) as transport:
        await transport.prepare()
        pair.fail_over()
        pair.primary.call("XADD", "jobs", "*", "body", "news")
        taken = []
        with trio.fail_after(30):
            while not taken:
                with suppress(TransportError):
                    taken = await take(transport, 1)
        assert taken[0].body == b"news"


async def test_a_frozen_primary_costs_one_timeout_for_all_connections(pair):
    async with connect(pair.dsn, read_timeout=1) as transport:
        await transport.send(Note(1))
        pair.primary.freeze()
        pair.fail_over()
        with pytest.raises(TransportError, match="no answer in time"):
            await transport.get(5, PLENTY)
        await transport.send(Note(2))
        assert numbers(await transport.get(5, PLENTY)) == [1, 2]


async def test_an_address_that_leads_to_a_replica_is_named_as_such(pair):
    with pytest.raises(TransportError, match="read-only replica"):
        async with connect(f"redis://{pair.replica.address}"):
            pass


async def test_a_confirmed_send_and_requeue_are_on_the_replica(pair):
    pair.between.delay = 0.1
    async with connect(pair.dsn) as transport:
        await transport.send(Note(1))
        assert pair.replica.call("XLEN", "jobs") == 1
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        await transport.requeue_failed(None)
        lose_primary(pair)
        assert numbers(await transport.get(5, PLENTY)) == [1]
        await assert_counts(transport, in_flight=1)


async def test_a_replica_that_joins_later_is_waited_for(pair):
    pair.replica.promote()
    async with connect(pair.dsn) as transport:
        await transport.send(Note(1))
        pair.rejoin()
        pair.between.delay = 0.1
        await transport.send(Note(2))
        assert pair.replica.call("XLEN", "jobs") == 2


async def test_a_primary_that_was_replaced_behind_its_back_confirms_nothing(pair):
    async with connect(pair.dsn, read_timeout=2) as transport:
        await transport.send(Note(1))
        pair.fail_over()
        with pytest.raises(TransportError, match="another server has become the primary"):
            await transport.send(Note(2))
        await transport.send(Note(3))
        assert numbers(await take(transport, 2)) == [1, 3]


async def test_a_send_to_the_new_primary_confirms_none_to_the_old(pair):
    async def send_to_the_old():
        with pytest.raises(TransportError):
            await transport.send(Note(2))

    wait_until(lambda: int(pair.replica.info()["uptime_in_seconds"]) >= 3, "the replica to settle")
    async with connect(pair.dsn, read_timeout=3) as transport:
        await transport.send(Note(1))
        pair.fail_over()
        async with connect(pair.dsn) as other:
            await other.send(Note(1))  # the new primary now has the script, and answers sooner
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_to_the_old)
            await trio.testing.wait_all_tasks_blocked()
            await transport.send(Note(3))  # the first connection is busy, so this opens another
        await transport.send(Note(4))
        assert numbers(await transport.get(5, PLENTY)) == [1, 1, 3, 4]


@pytest.mark.parametrize("replica_is", ["given up on", "never seen"])
async def test_an_address_that_moves_long_after_the_promotion_is_followed(
    pair, monkeypatch, replica_is
):
    monkeypatch.setattr(replication, "_WATCH_SECONDS", 0.05)
    if replica_is == "never seen":
        pair.replica.promote()
        wait_until(lambda: pair.primary.info()["connected_slaves"] == "0", "the replica to leave")
    async with connect(pair.dsn, read_timeout=2) as transport:
        pair.replica.promote()
        await transport.send(Note(1))
        pair.fail_over()
        wait_until(lambda: pair.replica.info()["connected_clients"] == "1", "us to leave")
        await transport.send(Note(2))
    assert pair.primary.call("XLEN", "jobs") == 1


@pytest.mark.parametrize(("fault", "recovery"), [("kill", "start"), ("freeze", "thaw")])
async def test_a_replica_that_is_away_holds_sends_up_once(pair, fault, recovery, caplog):
    async with connect(pair.dsn, read_timeout=2) as transport:
        await transport.send(Note(0))
        getattr(pair.replica, fault)()
        for note in notes(5):
            await transport.send(note)
        [line] = caplog.messages
        assert line.startswith("1 of Redis's 1 replica(s) did not confirm")
        getattr(pair.replica, recovery)()
        pair.rejoin()
        await transport.send(Note(5))
        wait_until(lambda: _is_level(pair.primary.info("replication")), "the replica")
        pair.between.delay = 0.1
        await transport.send(Note(6))
        assert pair.replica.call("XLEN", "jobs") == 8


def _is_level(info):
    return f"offset={info['master_repl_offset']}," in info["slave0"]


async def test_waiting_for_replicas_can_be_turned_off(pair):
    stop_replicating(pair)
    async with connect(pair.dsn, wait_for_replicas="false") as transport:
        await transport.send(Note(1))
    assert "cmdstat_wait" not in pair.primary.info("commandstats")


async def test_what_the_new_primary_never_leased_to_us_is_recalled(pair):
    async with connect(pair.dsn) as transport:
        await transport.send_many(notes(3))
        [kept] = await take(transport, 1)
        stop_replicating(pair)
        undone = await take(transport, 2)
        lose_primary(pair)
        with trio.fail_after(30):
            await transport.wait_recalled()
        assert [d.recalled for d in (kept, *undone)] == [False, True, True]
        assert await transport.ack([kept, *undone]) == undone
        assert numbers(await take(transport, 2)) == [1, 2]


async def test_an_ack_that_was_undone_repeats_its_key_in_order_and_at_once(pair):
    async with connect(pair.dsn, redeliver_timeout=999) as transport:
        await transport.send_many(notes(3), key="a")
        first, *rest = await take(transport, 3)
        stop_replicating(pair)
        await transport.ack([first])
        lose_primary(pair)
        assert await transport.ack(rest) == rest  # or the first would be the last to run
        again = await take(transport, 3)
        assert (numbers(again), any(d.suspect for d in again)) == ([0, 1, 2], False)


async def test_an_idle_worker_finds_an_ack_that_was_undone(pair):
    async with connect(pair.dsn, redeliver_timeout=999) as transport:
        await transport.send(Note(1))
        held = await take(transport, 1)
        stop_replicating(pair)
        await transport.ack(held)
        lose_primary(pair)
        with trio.fail_after(30):
            await transport.wait(0.01)
        assert numbers(await transport.get(1, PLENTY)) == [1]


async def test_a_wait_outlives_a_failover_just_after_it_was_stored(pair):
    async with connect(pair.dsn) as transport:
        await transport.send(Note(1))
        [failed] = await take(transport, 1)
        wait_replicated(pair)
        pair.between.delay = 0.2
        failed.attempts, failed.delay = 1, 60
        assert not await transport.defer([failed])
        lose_primary(pair)
        again = await transport.get(1, PLENTY)  # it may come early, with the rest of its wait
        assert all(d.delay > 50 and d.attempts == 1 for d in again)
        await assert_counts(transport, delayed=1 - len(again), in_flight=len(again))


async def test_a_wait_that_no_replica_got_is_stored_again_and_holds_up_no_ack(pair):
    async def defer_in_vain():
        with pytest.raises(TransportError):
            await transport.defer([failed])

    async with connect(pair.dsn, read_timeout=2) as transport:
        await transport.send_many(notes(2))
        failed, handled = await take(transport, 2)
        stop_replicating(pair)
        failed.delay = 60
        async with trio.open_nursery() as nursery:
            nursery.start_soon(defer_in_vain)
            await until(lambda: pair.primary.info()["blocked_clients"] == "1", 5)
            assert not await transport.ack([handled])
            lose_primary(pair)
        assert not await transport.defer([failed])
        assert numbers(await transport.get(2, PLENTY)) == [1]
        await assert_counts(transport, delayed=1, in_flight=1)


@pytest.mark.parametrize(
    ("history", "uptime", "expected"), [("old", 600, 0), ("old", 2, 1), ("other", 600, 1)]
)
def test_only_the_promoted_replica_may_begin_without_one(history, uptime, expected):
    replicas = replication.Replicas(patience=10)
    replicas.note({"master_replid": "old", "connected_slaves": "1", "slave0": "state=online"})
    replicas.note({"master_replid": "new", "master_replid2": history, "uptime_in_seconds": uptime})
    assert replicas.expected == expected


def test_an_address_that_swings_back_to_the_old_primary_needs_its_replica_again():
    replicas = replication.Replicas(patience=10)
    replicas.note({"master_replid": "old", "connected_slaves": "1", "slave0": "state=online"})
    replicas.note({"master_replid": "new", "master_replid2": "old", "uptime_in_seconds": 600})
    replicas.note({"master_replid": "old", "uptime_in_seconds": 600})
    assert replicas.expected == 1


# Under Sentinel


async def round_trip(dsn, **options):
    async with connect(dsn, **options) as transport:
        await transport.send(Note(7))
        assert numbers(taken := await take(transport, 1)) == [7]
        assert not await transport.ack(taken)


def test_a_worker_follows_the_sentinels_to_a_new_primary(folder, tmp_path):
    with ExitStack() as stack:
        primary, replica = (stack.enter_context(RedisServer(new_folder(folder))) for _ in range(2))
        replica.follow(primary)
        sentinel = stack.enter_context(SentinelServer(folder, primary.port, down_after=2))
        wait_until(lambda: sentinel.healthy("REPLICAS"), "the sentinel to find the replica")
        dsn = f"redis:?host[{sentinel.address}]&sentinel_master={SERVICE}&read_timeout=999"
        fleet = Fleet(stack.enter_context(Project(tmp_path)), dsn, work="await trio.sleep(0.002)")
        fleet.send(500)
        fleet.add()
        fleet.wait_for(50)
        primary.freeze()  # so that only the sentinel can end the call that the worker is in
        wait_until(lambda: sentinel.primary_port() == replica.port, "the failover")
        fleet.send(100)
        fleet.wait_for(600)
        assert fleet.tally().out_of_order == 0


async def test_no_new_connection_goes_to_a_primary_that_is_being_replaced(folder):
    with ExitStack() as stack:
        primary, replica = (stack.enter_context(RedisServer(new_folder(folder))) for _ in range(2))
        replica.follow(primary)
        sentinel = stack.enter_context(SentinelServer(folder, primary.port, down_after=60))
        wait_until(lambda: sentinel.healthy("REPLICAS"), "the sentinel to find the replica")
        replica.freeze()  # so that the failover goes on and on
        sentinel.call("SENTINEL", "FAILOVER", SERVICE)
        with pytest.raises(TransportError, match="No master found"):
            await round_trip(f"redis://{sentinel.address}?sentinel={SERVICE}")


async def test_sentinels_that_are_down_or_silent_are_passed_over(redis_server, folder):
    with ExitStack() as stack:
        dead, silent, well = (
            stack.enter_context(SentinelServer(new_folder(folder), redis_server.port))
            for _ in range(3)
        )
        dead.kill()
        silent.freeze()
        hosts = [each.address for each in (dead, silent, well)]
        await round_trip("redis:///passed/over", host=hosts, sentinel=SERVICE, timeout=4)
        with pytest.raises(TransportError, match=f"No master found for 'x' : {dead.address}"):
            await round_trip("redis://", host=hosts[::2], sentinel="x")
        with pytest.raises(TransportError, match=r"it is a sentinel.*\?sentinel=NAME"):
            await round_trip(f"redis://{well.address}")


async def test_searches_that_overlap_forget_no_sentinel(redis_server, folder):
    with (
        SentinelServer(new_folder(folder), redis_server.port) as first,
        SentinelServer(new_folder(folder), redis_server.port) as second,
    ):
        hosts = [first.address, second.address]
        async with connect("redis:///overlap", host=hosts, sentinel=SERVICE) as transport:
            for dying in (first, second):
                dying.kill()
                async with trio.open_nursery() as nursery:
                    for _ in range(3):
                        nursery.start_soon(transport.list_failed)  # each has its own connection
                dying.start()
            assert await transport.list_failed() == []


async def test_auth_is_for_the_sentinels_that_want_it(redis_server, folder):
    lines = ["requirepass hunter2", "user finder on >secret +sentinel|masters"]
    with (
        SentinelServer(new_folder(folder), redis_server.port, lines=lines) as shut,
        SentinelServer(new_folder(folder), redis_server.port) as open_to_all,
    ):
        login, query = f"{USER}:{PASSWORD}", f"stream=auth&sentinel={SERVICE}"
        await round_trip(f"redis://{login}@{shut.address}?{query}&auth=hunter2")
        await round_trip(f"redis://{login}@{shut.address}?{query}", auth=["finder", "secret"])
        await round_trip(f"redis://{open_to_all.address}?{query}", auth=[USER, PASSWORD])
        with pytest.raises(TransportError, match="Authentication required") as caught:
            await round_trip(f"redis://{login}@{shut.address}?{query}&auth=hunter3")
    assert "hunter3" not in str(caught.value)


async def test_the_sentinels_and_the_primary_may_speak_tls(redis_server, folder):
    certificates = redis_server.certificates
    lines = ["tls-replication yes", f"tls-ca-cert-file {certificates.ca_file}"]
    with SentinelServer(
        folder, redis_server.secure_port, lines=lines, certificates=certificates
    ) as sentinel:
        dsn = f"rediss://{sentinel.secure_address}/secure?sentinel={SERVICE}"
        await round_trip(dsn, ssl={"cafile": certificates.ca_file})
        with pytest.raises(TransportError, match="certificate verify failed"):
            await round_trip(dsn)
