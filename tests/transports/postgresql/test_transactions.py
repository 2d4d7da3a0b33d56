"""Sending inside the user's own transactions."""

import asyncio
import json
import random
import threading
from contextlib import ExitStack

import asyncpg
import psycopg
import pytest
import sqlalchemy
import trio

from nexus_trio import Failure, MessageError, Outgoing, open_transport
from nexus_trio.transports.postgresql.batch import WRONG_DATABASE, send_call
from tests.support.brokers import (
    PLENTY,
    SERIALIZER,
    Postgresql,
    assert_counts,
    assert_nothing_comes,
    numbers,
    take,
)
from tests.support.fleet import Fleet
from tests.support.processes import Project, wait_until
from tests.support.workers import until

ODD = "'; -- \"\\ %s :name $1 é 🦉"


def send(db, number, key=None, delay=None):
    query = "SELECT nexus_send('default', 'Note', %s, %s, %s)"
    return db.execute(query, (json.dumps({"number": number}), key, delay)).fetchone()[0]


async def test_a_message_is_queued_only_if_its_transaction_commits(broker, transport):
    with broker.connect() as db:
        send(db, 1, "a")
        db.rollback()
        send(db, 2, "a")
        with db.transaction(force_rollback=True):
            send(db, 3, "a")
        with db.transaction():
            send(db, 4, "a")
        await assert_nothing_comes(transport)
    assert numbers(await take(transport, 2)) == [2, 4]
    await assert_counts(transport, in_flight=2)


@pytest.mark.parametrize("delay", [None, "1 ms"])
@pytest.mark.parametrize("older", ["the slow one", "the quick one"])
async def test_a_message_that_commits_after_later_ids_is_found_at_once(
    broker, transport, delay, older
):
    """A snapshot does not list an open transaction that is younger than the last to end."""
    await assert_nothing_comes(transport)
    with broker.connect() as slow, broker.connect() as quick:
        (slow if older == "the slow one" else quick).execute("SELECT pg_current_xact_id()")
        send(slow, 1, delay=delay)
        send(quick, 2)
        quick.commit()
        await trio.sleep(0.01)
        await transport.ack(await take(transport, 1))
        await assert_nothing_comes(transport)
    assert numbers(await transport.get(10, PLENTY)) == [1]


async def test_a_transaction_with_many_savepoints_does_not_swell_the_bookmark(broker, transport):
    """Each has an id that no snapshot lists, and a search would compare them all with all."""
    await assert_nothing_comes(transport)
    with broker.connect() as db:
        db.execute(
            """DO $$ BEGIN FOR n IN 1..500 LOOP
                BEGIN PERFORM nexus_send('default', 'Note', jsonb_build_object('number', n), 'a');
                EXCEPTION WHEN unique_violation THEN END;
            END LOOP; END $$"""
        )
        await assert_nothing_comes(transport)
        [(bookmark,)] = broker.sql("SELECT nexus_look('default', '{}', NULL)::text")
        assert len(bookmark) < 1000
    assert numbers(await transport.get(500, PLENTY)) == list(range(1, 501))


@pytest.mark.parametrize("seed", range(3))
async def test_however_transactions_overlap_each_commit_is_found_at_once(broker, transport, seed):
    chance, committed = random.Random(seed), []
    with ExitStack() as stack:
        senders = {stack.enter_context(broker.connect()): [] for _ in range(3)}
        for number in range(300):
            db, sent = chance.choice(list(senders.items()))
            action = chance.choice(
                ["send", "send", "savepoint", "commit", "rollback", *["get"] * 4]
            )
            if action == "send":
                send(db, number, delay=chance.choice([None, "1 microsecond"]))
                sent.append(number)
            elif action == "savepoint":
                db.execute("SAVEPOINT here")
            elif action == "get":
                assert sorted(numbers(await transport.get(300, PLENTY))) == sorted(committed)
                committed.clear()
            else:
                getattr(db, action)()
                committed += sent * (action == "commit")
                sent.clear()


async def test_a_late_commit_waits_for_the_message_of_its_key_that_is_held(broker, transport):
    with broker.connect() as slow, broker.connect(autocommit=True) as quick:
        send(slow, 1, "a")
        send(quick, 2, "a")
        held = await take(transport, 1)
        send(slow, 3, "a")
        slow.commit()
        send(quick, 4, "a")
    await assert_nothing_comes(transport)
    await transport.ack(held)
    assert numbers(await take(transport, 3)) == [1, 3, 4]


@pytest.mark.parametrize("listed", [True, False])
async def test_a_transaction_that_ends_while_a_fetch_waits_keeps_its_order(
    broker, transport, listed
):
    await assert_nothing_comes(transport)
    taken = []

    async def fetch():
        taken.extend(await transport.get(10, PLENTY))

    with broker.connect() as slow, broker.connect() as other_worker:
        (slow if listed else other_worker).execute("SELECT pg_current_xact_id()")
        send(slow, 1, "a")
        send(other_worker, 0)
        other_worker.commit()
        send(slow, 2, "a")
        other_worker.execute("SELECT nexus_lock('default')")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fetch)
            await until(lambda: broker.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            slow.commit()
            other_worker.commit()
    assert numbers(taken) == [1, 0, 2]


async def test_a_send_behind_a_head_that_is_acked_meanwhile_is_not_stranded(broker, transport):
    with broker.connect() as db:
        send(db, 1, "a")
        db.commit()
        held = await take(transport, 1)
        db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        send(db, 2, "a")
        await transport.ack(held)
        await assert_nothing_comes(transport)
    assert numbers(await transport.get(10, PLENTY)) == [2]


@pytest.mark.parametrize("level", list(psycopg.IsolationLevel)[1:])
async def test_senders_wait_for_no_lock_and_never_conflict(broker, transport, level):
    with ExitStack() as stack:
        stack.enter_context(broker.connect()).execute("SELECT nexus_lock('default')")
        first, second = (stack.enter_context(broker.connect()) for _ in range(2))
        for db in first, second:
            db.isolation_level = level
            db.execute("SET lock_timeout = 1")
        for number, (db, key) in enumerate(
            [(first, "a"), (second, "b"), (first, "b"), (second, "a")]
        ):
            send(db, number, key)
    assert numbers(await take(transport, 4)) == [0, 1, 2, 3]


async def test_only_one_open_transaction_notifies(broker, transport):
    """Those that do commit one at a time."""
    [(channel,)] = broker.sql("SELECT nexus_channel('default')")
    with ExitStack() as stack:
        listener = stack.enter_context(broker.connect(autocommit=True))
        listener.execute(f"LISTEN {channel}")
        senders = [stack.enter_context(broker.connect()) for _ in range(4)]
        for number, db in enumerate(senders):
            send(db, number)
        for db in senders:
            db.commit()
        heard = []
        listener.add_notify_handler(heard.append)
        for _ in range(2):  # the server may write them after its first answer
            listener.execute("SELECT 1")
        assert len(heard) == 1


# The call that any driver can make


def with_psycopg(url, address, batch):
    with psycopg.connect(url) as db:
        db.execute(*send_call(address, batch))


def with_client_side_binding(url, address, batch):
    """As Django's cursor does it."""
    with psycopg.connect(url, cursor_factory=psycopg.ClientCursor) as db:
        db.execute(*send_call(address, batch))


def with_asyncpg(url, address, batch):
    async def main():
        db = await asyncpg.connect(url)
        query, values = send_call(address, batch, placeholders=["$1", "$2", "$3", "$4"])
        await db.execute(query, *values)
        await db.close()

    asyncio.run(main())


def with_sqlalchemy(url, address, batch):
    engine = sqlalchemy.create_engine(url.replace("://", "+psycopg://"))
    query, values = send_call(address, batch, placeholders=[":a", ":b", ":c", ":d"])
    with engine.begin() as db:
        db.execute(sqlalchemy.text(query), dict(zip("abcd", values, strict=True)))
    engine.dispose()


@pytest.mark.parametrize(
    "driver", [with_psycopg, with_client_side_binding, with_asyncpg, with_sqlalchemy]
)
async def test_any_driver_can_send_any_batch(postgresql, driver):
    batch = [
        Outgoing(None, {"type": f"\0{ODD}"}, b"\xff\0", ODD, 12.5),
        Outgoing(b"", {}, b"", "2", 13),
        Outgoing(b"\0\xfe", {"nul": "\0"}, None, "3", 14),
    ]
    options = {"schema": f"{ODD}{driver.__name__}", "queue": ODD}
    async with open_transport(postgresql.url, SERIALIZER, options=options) as transport:
        await trio.to_thread.run_sync(driver, postgresql.url, transport.address, batch)
        got = await take(transport, 3)
    assert [Outgoing(d.body, d.headers, d.key, d.message_id, d.sent_at) for d in got] == batch


async def test_a_connection_to_a_copy_of_the_database_is_refused(postgresql, pgbouncer):
    first, copy = (Postgresql(postgresql).schema for _ in range(2))
    postgresql.sql(f"CREATE DATABASE {first}")
    async with open_transport(f"{postgresql.url}?dbname={first}", SERIALIZER) as transport:
        call = send_call(transport.address, [Outgoing(b"1", {})])
    postgresql.sql(f"CREATE DATABASE {copy} TEMPLATE {first}")
    with pgbouncer.connect(dbname=first) as db:
        db.execute(*call)
    with pgbouncer.connect(dbname=copy) as db, pytest.raises(psycopg.Error) as raised:
        db.execute(*call)
    assert raised.value.sqlstate == WRONG_DATABASE


@pytest.mark.parametrize(
    "bad",
    [Outgoing(b"", {}, None, "\0"), Outgoing(b"", {"a": object()}), Outgoing(b"", {"a": "\ud800"})],
)
async def test_what_the_table_cannot_hold_is_refused_with_its_batch(transport, bad):
    with pytest.raises(MessageError, match="cannot store"):
        await transport.publish([Outgoing(b"1", {}), bad])
    await assert_counts(transport)


# nexus_send


async def test_nexus_send_takes_a_key_a_delay_and_headers(broker, transport):
    [(id,)] = broker.sql(
        """SELECT nexus_send('default', 'Note', '{"number": 7}', key => %s, headers => %s)""",
        ODD,
        json.dumps({"odd": ODD}),
    )
    broker.sql("SELECT nexus_send('default', 'Note', '{}', delay => '1 hour')")
    broker.sql("SELECT nexus_send('another', 'Note', '{}')")
    [delivery] = await take(transport, 1)
    assert (numbers([delivery]), delivery.key, delivery.message_id) == ([7], ODD.encode(), id)
    assert delivery.headers == {"type": "Note", "odd": ODD}
    await assert_counts(transport, delayed=1, in_flight=1)
    await transport.reject([Failure(delivery, "no")])
    assert [each.message_id for each in await transport.list_failed()] == [id]


@pytest.mark.parametrize(
    "body", ["to_jsonb(new)", "row_to_json(new)", "convert_to(to_json(new)::text, 'UTF8')"]
)
async def test_a_trigger_can_send_from_any_search_path(broker, transport, body):
    broker.sql(
        f"""CREATE TABLE notes (number int);
        CREATE FUNCTION noted() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM {broker.schema}.nexus_send('default', 'Note', {body}, 'a'); RETURN NULL;
        END $$;
        CREATE TRIGGER noted AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION noted()"""
    )
    broker.server.sql(f"INSERT INTO {broker.schema}.notes VALUES (1), (2)")
    assert numbers(await take(transport, 2)) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("'', 'Note', '{}'", "queue's name"),
        ("NULL, 'Note', '{}'", "queue's name"),
        ("'default', NULL, '{}'", "needs a type"),
        ("'default', 'Note', '{}', headers => '[]'", "object of strings"),
        ("""'default', 'Note', '{}', headers => '{"a": ["b"]}'""", "object of strings"),
        ("'default', 'Note', '{}', repeat('k', 70000)", "65536 bytes"),
    ],
)
async def test_nexus_send_names_what_is_wrong(broker, transport, arguments, words):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=words):
        broker.sql(f"SELECT nexus_send({arguments})")


def test_four_workers_and_eight_senders_with_rollbacks_keep_100_keys_in_order(broker, tmp_path):
    """Senders number each key's messages under a row lock, as an application's updates would."""
    keys, committed = 100, []

    def keep_sending(seed):
        chance = random.Random(seed)
        with broker.connect() as db:
            for _ in range(250):
                sent = []
                for key in sorted(chance.sample(range(keys), 3)):
                    query = "UPDATE counters SET n = n + 1 WHERE key = %s RETURNING n"
                    sent.append(db.execute(query, [key]).fetchone()[0] * keys + key)
                for number in chance.sample(sent, 3):
                    query = "SELECT nexus_send('default', 'Job', %s, %s)"
                    db.execute(query, (json.dumps({"number": number}), str(number % keys)))
                db.execute("SELECT pg_sleep(%s)", [chance.choice([0] * 30 + [0.05])])
                if chance.random() < 0.2:
                    db.rollback()
                else:
                    db.commit()
                    committed.extend(sent)

    with Project(tmp_path) as project:
        work = "await trio.lowlevel.checkpoint()"
        fleet = Fleet(project, broker.dsn, keys=keys, work=work, options="concurrency=8")
        workers = [fleet.add() for _ in range(4)]
        wait_until(lambda: fleet.log.count("Consuming") == 4, "the workers")
        broker.sql(f"CREATE TABLE counters AS SELECT generate_series(0, {keys - 1}) AS key, 0 AS n")
        senders = [threading.Thread(target=keep_sending, args=[seed]) for seed in range(8)]
        for thread in senders:
            thread.start()
        for thread in senders:
            thread.join()
        fleet.sent = len(committed)
        fleet.wait_for(fleet.sent)
        fleet.stop(*workers)
        assert sorted(number for number, _ in fleet.handled) == sorted(committed)
        assert len(committed) > 4000
        assert len({process for _, process in fleet.handled}) == 4
        assert (fleet.tally().out_of_order, "ERROR" in fleet.log) == (0, False)
    assert broker.sql("SELECT count(*) FROM nexus_messages") == [(0,)]
