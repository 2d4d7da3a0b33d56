"""Waking, sharing commits, and fetching ahead."""

import math
import random
from contextlib import suppress

import pytest
import trio
from psycopg import IsolationLevel

from nexus_trio import Failure, Outgoing, TransportError
from nexus_trio.transports.postgresql import ahead, bookmarks, fetcher, link, poll
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    Note,
    assert_counts,
    notes,
    numbers,
    take,
)
from tests.support.proxy import Proxy
from tests.support.workers import until


@pytest.mark.parametrize("sender", ["sql", "transport", "transport beside an open sender"])
async def test_a_send_wakes_a_worker_that_does_not_poll(broker, transport, monkeypatch, sender):
    monkeypatch.setattr(fetcher, "_FIRST_PAUSE", 3600)
    async with broker.open() as worker, trio.open_nursery() as nursery:
        assert not await worker.get(1, PLENTY)
        nursery.start_soon(worker.wait, 3600)
        await trio.sleep(0.1)
        assert nursery.child_tasks
        with broker.connect() as db:
            if sender != "transport":
                db.execute("SELECT nexus_send('default', 'Note', '{}')")
            if sender == "sql":
                db.commit()
            else:
                await transport.send(Note(1))
            await until(lambda: not nursery.child_tasks)


@pytest.mark.parametrize("name", ["Note", 'a "b", \\ {%s} \'é', "NULL", ""])
async def test_polls_take_the_cheap_way_and_pass_over_skipped_types(
    broker, transport, monkeypatch, name
):
    await transport.publish([Outgoing(b"1", {"type": name})])
    assert not await transport.get(1, PLENTY, [name])
    monkeypatch.delattr(link.Link, "call")
    monkeypatch.setattr(poll, "_PATIENCE_SECONDS", PATIENCE)
    with trio.move_on_after(0.1) as waiting:
        await transport.wait(0.01, [name])
    assert waiting.cancelled_caught
    monkeypatch.undo()
    with trio.fail_after(PATIENCE):
        await transport.wait(0.01, ["Other"])


async def test_a_fetch_waits_for_a_poll_that_nobody_waits_for(broker, transport):
    assert not await transport.get(1, PLENTY)
    with broker.connect() as db:
        db.execute("LOCK nexus_messages")
        db.execute("""SELECT nexus_send('default', 'Note', '{"number": 1}')""")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transport.wait, 0.01)
            await until_one_waits(broker)
            nursery.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, db.execute, "SELECT pg_sleep(0.1); COMMIT")
            assert numbers(await take(transport, 1)) == [1]


@pytest.mark.parametrize(("size", "turns"), [(100, 1), (2**19, 2)])
async def test_a_fetch_takes_one_round_trip_unless_it_is_large(broker, size, turns):
    bodies = [bytes([number]) * size for number in range(3)]
    with Proxy(broker.server.port) as proxy:
        async with broker.open(port=proxy.port) as transport:
            assert not await transport.get(1, PLENTY)
            await transport.publish([Outgoing(body, {}) for body in bodies])
            before = proxy.turns
            assert [delivery.body for delivery in await transport.get(3, PLENTY)] == bodies
            assert proxy.turns - before == turns


async def test_a_large_fetch_whose_row_moves_before_it_is_read_is_made_again(
    broker, transport, monkeypatch
):
    async def read_and_move(*args):
        monkeypatch.setattr(link.Link, "call_and_read", call_and_read)
        found = await call_and_read(*args)
        assert broker.sql("UPDATE nexus_messages SET size = size WHERE id = 1 RETURNING state") == [
            ("leased",)
        ]
        return found

    call_and_read = link.Link.call_and_read
    await transport.publish([Outgoing(bytes(2**20), {}), Outgoing(b"2", {})])
    monkeypatch.setattr(fetcher, "_DIGGING_SECONDS", PATIENCE)
    monkeypatch.setattr(link.Link, "call_and_read", read_and_move)
    taken = await transport.get(2, PLENTY)
    assert [(len(each.body), each.suspect) for each in taken] == [(2**20, False), (1, False)]


@pytest.mark.parametrize("size", [200, 2000])
async def test_reading_the_queue_cannot_make_a_serializable_sender_fail(broker, size):
    async with broker.open(options="-c default_transaction_isolation=serializable") as transport:
        await transport.publish([Outgoing(bytes(size), {})] * 1000)
        broker.sql("CREATE TABLE stock AS SELECT 1 AS units")
        with broker.connect() as sender, broker.connect() as other:
            sender.isolation_level = other.isolation_level = IsolationLevel.SERIALIZABLE
            sender.execute("TABLE stock")
            other.execute("UPDATE stock SET units = 2")
            other.commit()
            assert len(await transport.peek(limit=1000)) == 1000
            await transport.statistics_by_type()
            assert len(await transport.get(1000, PLENTY)) == 1000
            sender.execute("SELECT nexus_send('default', 'Note', '{}')")
        await assert_counts(transport, ready=1, in_flight=1000)


async def test_a_link_that_is_too_slow_for_a_fetch_is_given_longer(broker, monkeypatch):
    with Proxy(broker.server.port) as proxy:
        async with broker.open(port=proxy.port) as transport:
            await transport.publish([Outgoing(bytes(200_000), {})])
            await transport.prepare()
            monkeypatch.setattr(link, "ANSWER_SECONDS", 0.5)
            monkeypatch.setattr(link, "_SLOWEST_TRANSFER", math.inf)
            proxy.bandwidth = 200_000
            with pytest.raises(TransportError, match="no answer"):
                await transport.get(1, PLENTY)
            taken = []
            for _ in range(4):
                with suppress(TransportError):
                    taken = taken or await transport.get(1, PLENTY)
            assert len(taken) == 1


async def test_overlapping_sends_share_commits(broker, transport):
    async with trio.open_nursery() as nursery:
        for note in notes(100):
            nursery.start_soon(transport.send, note)
    [(count, commits)] = broker.sql(
        "SELECT count(*), count(DISTINCT xmin::text) FROM nexus_messages"
    )
    assert (count, commits <= 5) == (100, True)


async def test_a_send_that_is_stuck_delays_no_renewal_or_ack(broker, transport, monkeypatch):
    monkeypatch.setattr(link, "ANSWER_SECONDS", 3600)
    await transport.send(Note(1))
    held = await take(transport, 1)
    broker.sql(
        """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$;
        CREATE TRIGGER stall AFTER INSERT ON nexus_messages EXECUTE FUNCTION stall()"""
    )
    async with trio.open_nursery() as nursery:
        with broker.connect() as db, trio.fail_after(PATIENCE):
            db.execute("SELECT pg_advisory_xact_lock(7)")
            nursery.start_soon(transport.send, Note(2))
            await until_one_waits(broker)
            assert not await transport.renew(held)
            assert not await transport.ack(held)


async def test_a_message_that_cannot_be_parked_stays_ours_and_stops_no_ack(broker, transport):
    await transport.send_many(notes(2))
    bad, good = await take(transport, 2)
    broker.sql("ALTER TABLE nexus_failed ADD CONSTRAINT no_room CHECK (false)")
    with pytest.raises(TransportError, match="no_room"):
        await transport.reject([Failure(bad, "no")])
    assert not await transport.ack([good])
    assert not await transport.renew([bad])


async def test_a_row_that_was_changed_by_hand_is_found_in_the_end(broker, transport, monkeypatch):
    monkeypatch.setattr(bookmarks, "LIFE_SECONDS", 0.5)
    await transport.send(Note(1), delay=3600)
    assert not await transport.get(1, PLENTY)
    broker.sql("UPDATE nexus_messages SET due = now() - interval '1 day', headers = '{'")
    [delivery] = await take(transport, 1)
    assert delivery.headers == {"type": "(unreadable headers)"}


@pytest.mark.parametrize("state", ["leased", "returned", "delayed"])
async def test_deleting_the_first_message_of_a_key_by_hand_lets_the_rest_go(
    broker, transport, state
):
    await transport.send_many(notes(4), key="a")
    [first] = await take(transport, 1)
    assert not await transport.get(10, PLENTY)
    first.delay = 3600
    if state != "leased":
        await (transport.release if state == "returned" else transport.defer)([first])
    with broker.connect() as db:
        db.execute("DELETE FROM nexus_messages WHERE id = 1")
        db.execute("DELETE FROM nexus_messages WHERE id = 2")
        assert db.execute("SHOW synchronous_commit").fetchone() == ("on",)
    assert numbers(await transport.get(10, PLENTY)) == [2, 3]


async def until_one_waits(broker):
    await until(lambda: broker.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))


async def test_deleting_a_message_just_as_its_turn_comes_strands_nothing(broker, transport):
    await transport.send_many(notes(3), key="a")
    held = await take(transport, 1)
    assert not await transport.get(10, PLENTY)
    async with trio.open_nursery() as nursery:
        with broker.connect() as db:
            db.execute("DELETE FROM nexus_messages WHERE id = 2")
            nursery.start_soon(transport.ack, held)
            await until_one_waits(broker)
    assert numbers(await transport.get(10, PLENTY)) == [2]


async def test_deleting_by_hand_does_not_deadlock_with_a_worker(broker, transport):
    await transport.send(Note(1))
    await transport.send_many(notes(2), key="a")
    held = await take(transport, 2)
    async with trio.open_nursery() as nursery:
        with broker.connect() as db:
            db.execute("DELETE FROM nexus_messages WHERE id = 1")
            nursery.start_soon(transport.ack, held)
            await until_one_waits(broker)
            db.execute("DELETE FROM nexus_messages WHERE id = 2")
    assert numbers(await transport.get(10, PLENTY)) == [1]


async def test_a_lock_that_is_not_given_up_is_named_and_piles_up_no_connections(
    broker, transport, monkeypatch
):
    await transport.send(Note(1))
    await transport.prepare()
    monkeypatch.setattr(link, "LOCK_SECONDS", 0.05)
    with broker.connect() as db:
        db.execute("LOCK nexus_messages")
        with pytest.raises(TransportError, match="another transaction keeps the queue locked"):
            await transport.statistics()
        assert not broker.sql("SELECT 1 FROM pg_locks WHERE NOT granted")


async def test_vacuum_shortens_no_file_since_that_would_hold_up_senders(broker, transport):
    await transport.publish([Outgoing(random.Random(0).randbytes(100_000), {})])
    await transport.ack(await take(transport, 1))
    size = """SELECT pg_relation_size(oid), pg_relation_size(reltoastrelid) FROM pg_class
        WHERE oid = 'nexus_messages'::regclass"""
    before = broker.sql(size)
    broker.sql("VACUUM nexus_messages")
    assert broker.sql(size) == before


async def test_a_key_keeps_its_order_if_the_servers_clock_is_set_back(broker, transport):
    await transport.send_many(notes(3), key="a")
    broker.sql("UPDATE nexus_messages SET due = due + interval '1 hour' WHERE id = 1")
    assert numbers(await take(transport, 3)) == [0, 1, 2]


async def steady(transport, monkeypatch, keep=60):
    """Two equal fetches, after which a third is made ahead."""
    monkeypatch.setattr(ahead, "KEEP_SECONDS", 60)
    await transport.send_many(notes(1000))
    held = await take(transport, 300)
    monkeypatch.setattr(ahead, "KEEP_SECONDS", keep)
    held += await take(transport, 300)
    assert numbers(held) == list(range(600))
    if keep > 1:  # or it may be back already
        await assert_counts(transport, ready=100, in_flight=900)
    return held


@pytest.mark.parametrize(
    ("limit", "max_bytes", "skip", "count"),
    [(300, PLENTY, (), 300), (5, PLENTY, (), 5), (300, 1, (), 1), (300, PLENTY, ["Note"], 0)],
)
async def test_a_batch_that_was_fetched_ahead_is_given_only_if_it_fits(
    transport, monkeypatch, limit, max_bytes, skip, count
):
    await steady(transport, monkeypatch)
    assert numbers(await transport.get(limit, max_bytes, skip)) == list(range(600, 600 + count))


async def test_a_batch_that_was_fetched_ahead_overtakes_no_hand_back(transport, monkeypatch):
    await transport.release((await steady(transport, monkeypatch))[500:])
    assert numbers(await transport.get(300, PLENTY)) == list(range(500, 800))


async def test_nothing_is_fetched_ahead_for_a_worker_that_would_come_too_late(
    broker, transport, monkeypatch
):
    monkeypatch.setattr(ahead, "KEEP_SECONDS", 0)
    await transport.send_many(notes(1000))
    for _ in range(3):
        await take(transport, 300)
    await transport.get(1, PLENTY)
    assert broker.sql("SELECT count(*) FROM nexus_messages WHERE state = 'new'") == [(99,)]


@pytest.mark.parametrize("end", ["time", "close"])
async def test_a_batch_that_nobody_asks_for_goes_back(broker, transport, monkeypatch, end):
    async with broker.open() as worker:
        await steady(worker, monkeypatch, keep=0.05 if end == "time" else 60)
        if end == "time":
            returned = "SELECT count(*) FROM nexus_messages WHERE state = 'returned'"
            await until(lambda: broker.sql(returned) == [(300,)])
            await assert_counts(transport, ready=400, in_flight=600)
    await assert_counts(transport, ready=1000)


@pytest.mark.parametrize("seed", range(6))
async def test_in_any_history_a_key_is_in_order_and_nothing_is_stranded(broker, transport, seed):
    chance, sent, done = random.Random(seed), {b"a": [], b"b": [], b"c": []}, set()

    def check(batch):
        for key, ids in sent.items():
            got = [each.message_id for each in batch if each.key == key]
            assert got == [id for id in ids if id not in done][: len(got)]
            assert not {each.message_id for some in held for each in some}.intersection(got)

    async with broker.open() as other:
        held = ([], [])
        for step in range(200):
            who = chance.randrange(2)
            worker, mine = (transport, other)[who], held[who]
            action = chance.choice(["send", "get", "get", "ack", "reject", "release", "defer"])
            some = chance.sample(mine, min(len(mine), chance.randint(1, 4)))
            if action == "send":
                for n in range(3):
                    key, name = chance.choice([*sent, None]), chance.choice("XY")
                    await worker.publish([Outgoing(b"1", {"type": name}, key, f"{step}.{n}")])
                    sent.get(key, []).append(f"{step}.{n}")
            elif action == "get":
                skip = chance.choice(["", "", "X", "Y"])
                batch = await worker.get(
                    chance.randint(1, 6), chance.choice([30, PLENTY]), list(skip)
                )
                assert all(each.headers["type"] != skip for each in batch)
                check(batch)
                mine += batch
            else:
                items = [Failure(each, "no") for each in some] if action == "reject" else some
                assert not await getattr(worker, action)(items)
                mine[:] = [each for each in mine if each not in some]
                done.update(each.message_id for each in some if action in ("ack", "reject"))
    await transport.release(held[0])
    while batch := await transport.get(5, PLENTY):
        held = ()
        check(batch)
        await transport.ack(batch)
        done.update(each.message_id for each in batch)
    assert done >= {id for ids in sent.values() for id in ids}
    assert broker.sql("SELECT count(*) FROM nexus_messages") == [(0,)]
