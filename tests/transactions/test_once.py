"""What `ctx.once` records, for how long, and what the test kit proves with it."""

import logging
import sqlite3
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import pairwise

import anyio
import pytest
import trio

from nexus_trio import (
    AlreadyHandledError,
    AskError,
    ConfigurationError,
    Delivery,
    Endpoint,
    Envelope,
    HandlerContext,
    Outgoing,
    RetryPolicy,
    Worker,
)
from nexus_trio.testing import Faults, open_worker, simulate
from nexus_trio.worker.transactions.once import Records
from nexus_trio.worker.transactions.records import POSTGRESQL_TABLE
from tests.support.brokers import Postgresql
from tests.support.messages import Order, Refund, orders
from tests.support.processes import Project
from tests.support.workers import drain, left, parked, send

NEVER_AGAIN = RetryPolicy(max_retries=0)


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.execute("CREATE TABLE shipped (id)")
        yield db


@pytest.fixture(params=["sqlite", "postgresql"])
def any_db(request, db):
    if request.param == "postgresql":
        broker = Postgresql(request.getfixturevalue("postgresql"))
        broker.sql(f"CREATE SCHEMA {broker.schema}; CREATE TABLE shipped (id int)")
        db = broker.connect()
    with closing(db):
        yield db


def shipped(db):
    return sorted(id for (id,) in db.execute("SELECT id FROM shipped"))


async def send_copies(worker, ids):
    async with worker.connect() as transport:
        copies = [Outgoing(b'{"id": %d}' % id, {"type": "Order"}, None, f"m{id}") for id in ids]
        await transport.publish(copies)


@pytest.mark.parametrize("key", [None, lambda order: order.id])
async def test_a_batch_with_old_and_repeated_messages_handles_each_new_one_once(loop, db, key):
    worker = Worker("memory://", loop=loop, retry=NEVER_AGAIN)

    @worker.handler(batch_wait=0)
    async def ship(batch: list[Order], ctx: HandlerContext):
        with db:
            db.executemany("INSERT INTO shipped VALUES (?)", [[order.id] for order in batch])
            await ctx.once(db, key)

    for ids in range(10), [*range(5, 20), 12, 12], range(20):
        await send_copies(worker, ids)
        await drain(worker)
    assert (shipped(db), await left(worker)) == (list(range(20)), {})


@pytest.mark.parametrize("caught", [(), AlreadyHandledError], ids=["passes", "caught"])
async def test_a_partly_old_batch_loses_nothing_even_without_a_rollback(any_db, caught):
    db, worker = any_db, Worker("memory://", retry=NEVER_AGAIN)

    @worker.handler(batch_wait=0)
    async def ship(batch: list[Order], ctx: HandlerContext):
        with suppress(caught):
            await ctx.once(db)
            for order in batch:
                db.execute(f"INSERT INTO shipped VALUES ({order.id})")
        db.commit()

    for ids in range(3), range(8), [8, 8, 9]:
        await send_copies(worker, ids)
        await drain(worker)
    assert (shipped(db), await left(worker)) == (list(range(10)), {})


@pytest.mark.parametrize("kind", ["def", "async"])
@pytest.mark.parametrize("ends_with", ["commit", "rollback", None])
async def test_an_ack_for_the_record_of_a_failed_attempt_is_logged(
    any_db, loop, kind, ends_with, caplog
):
    db, retry = any_db, RetryPolicy(max_retries=1, delay=0.01)
    worker = Worker("memory://", loop=loop, retry=retry)

    def ship(order: Order, ctx: HandlerContext):
        ctx.once(db)
        if order.id == 1 and ctx.attempt == 1:
            ends_with and getattr(db, ends_with)()
            raise ValueError("half done")
        db.commit()

    async def ship_soon(order: Order, ctx: HandlerContext):
        ship(order, ctx)

    worker.handler(ship if kind == "def" else ship_soon)
    await send_copies(worker, [0, 0, 1, 2, 2])
    await drain(worker)
    assert warned_of(caplog) == ([] if ends_with == "rollback" else ["m1"])
    assert await left(worker) == {}


@pytest.mark.parametrize("fails", [True, False])
async def test_so_is_one_for_a_failed_batch_but_not_for_a_partly_old_one(db, loop, fails, caplog):
    worker = Worker("memory://", loop=loop, retry=NEVER_AGAIN)

    @worker.handler(batch_wait=0)
    async def ship(batch: list[Order], ctx: HandlerContext):
        with db:
            await ctx.once(db)
        assert not (fails and len(batch) == 4)

    for ids in range(4), range(3, 6):
        await send_copies(worker, ids)
        await drain(worker)
    assert warned_of(caplog) == (["m0", "m1", "m2", "m3"] if fails else [])


def warned_of(caplog):
    return sorted(each.message_id for each in caplog.records if "found its record" in each.message)


async def test_handlers_of_one_name_keep_their_own_records_in_whichever_order(db):
    seen = []

    async def run(*classes):
        worker = Worker("memory://")
        for cls in classes:

            async def handle(message, ctx: HandlerContext):
                with db:
                    await ctx.once(db, key=message.id)
                    seen.append(type(message).__name__)

            handle.__annotations__["message"] = cls
            worker.handler(handle)
        await send(worker, [Order(1), Refund(1), Refund(2)])
        await drain(worker)

    await run(Order, Refund)
    await run(Refund, Order)
    assert sorted(seen) == ["Order", "Refund", "Refund"]


async def ship_by_key(db, endpoints, ids, to=None, **options):
    """Run an application whose handler always has the same name. Returns what it shipped."""
    worker, seen = Worker(endpoints, retry=NEVER_AGAIN), []

    @worker.handler(batch_wait=0)
    async def ship(batch: list[Order], ctx: HandlerContext):
        await ctx.once(db, key=lambda order: order.id)
        db.commit()
        seen.extend(order.id for order in batch)

    async with worker.connect(to) as transport:
        await transport.send_many(map(Order, ids))
    await drain(worker, poll_interval=0.01, **options)
    return sorted(seen)


@pytest.mark.parametrize("other", ["queue.db?queue=billing", "billing.db", "billing/queue.db"])
async def test_two_applications_with_the_same_names_keep_their_own_records(any_db, tmp_path, other):
    (tmp_path / "billing").mkdir()
    one, other = f"sqlite:///{tmp_path}/queue.db", f"sqlite:///{tmp_path}/{other}"
    runs = [await ship_by_key(any_db, dsn, [1]) for dsn in (one, other, one + "?queue=default")]
    assert runs == [[1], [1], []]


async def test_a_queue_in_memory_does_not_make_two_applications_one(db, tmp_path):
    one, other = ({"default": f"sqlite:///{tmp_path}/{name}", "b": "memory://"} for name in "ab")
    assert [await ship_by_key(db, each, [1]) for each in (one, other, one)] == [[1], [1], []]


async def test_a_file_has_the_same_records_under_any_name(db, tmp_path):
    (tmp_path / "link.db").symlink_to("queue.db")
    dsns = [f"sqlite:///{tmp_path}/{name}.db" for name in ("queue", "link")]
    assert [await ship_by_key(db, dsn, [1]) for dsn in dsns] == [[1], []]


async def test_a_queue_in_postgresql_has_the_same_records_however_it_is_found(db, postgresql):
    one, other = Postgresql(postgresql), Postgresql(postgresql)
    postgresql.sql(f"CREATE SCHEMA {one.schema}; CREATE SCHEMA {other.schema}")
    by_path = f"{postgresql.url}?options=-csearch_path%3D"
    unnamed = one.dsn.replace("/postgres?", "?")  # libpq takes the user's name for the database's
    dsns = one.dsn, by_path + one.schema, unnamed, by_path + other.schema
    assert [await ship_by_key(db, dsn, [1]) for dsn in dsns] == [[1], [], [], [1]]


async def test_records_hold_across_the_endpoints_of_a_worker_as_those_change(any_db, tmp_path):
    a, b, c = (f"sqlite:///{tmp_path}/queue.db?queue={name}" for name in "abc")
    assert await ship_by_key(any_db, a, [1]) == [1]
    assert await ship_by_key(any_db, {"a": a, "b": b}, [1, 2, 3], "b", names=["b"]) == [2, 3]
    assert await ship_by_key(any_db, a, [2, 4]) == [4]
    assert await ship_by_key(any_db, {"b": b, "c": c}, [3, 5], "c") == [5]
    assert await ship_by_key(any_db, {"a": Endpoint(a, consume=False), "c": c}, [1], "c") == [1]


def test_a_handler_has_the_same_records_in_a_script_as_under_the_command(tmp_path):
    with Project(tmp_path) as project:
        project.write("shop.py", SCRIPT)
        for command in ["shop.py"], ["-m", "shop"], ["-c", "import shop; shop.main()"]:
            assert project.spawn([sys.executable, *command]).wait(60) == 0
        assert project.read("shipped") == "1"


SCRIPT = """
    import dataclasses, sqlite3, trio
    from nexus_trio import HandlerContext, Worker

    Order = dataclasses.make_dataclass("Order", [("id", int)])
    worker = Worker("sqlite:///queue.db")

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        with sqlite3.connect("shop.db") as db:
            ctx.once(db, key=order.id)
            with open("shipped", "a") as file:
                file.write("1")

    def main():
        worker.producer().send(Order(1))
        trio.run(lambda: worker.run(until_empty=True))

    if __name__ == "__main__":
        main()
"""


async def test_a_key_counts_for_one_handler_and_for_as_long_as_it_is_remembered(autojump_clock, db):
    worker, seen = Worker("memory://", remember=timedelta(hours=1)), []

    async def handle(message, ctx):
        with db:
            await ctx.once(db, key=message.id)
            seen.append((type(message), trio.current_time()))

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await handle(order, ctx)

    @worker.handler
    async def refund(refund: Refund, ctx: HandlerContext):
        await handle(refund, ctx)

    async with open_worker(worker) as app:
        for message, delay in (Order(1), 0), (Refund(1), 1), (Order(1), 3500), (Order(1), 3700):
            await app.send(message, delay=delay)
        await app.wait_idle()
    assert (seen, len(app.handled)) == ([(Order, 0), (Refund, 1), (Order, 3700)], 4)


async def test_old_records_are_pruned_in_small_steps(any_db):
    db, worker, counts = any_db, Worker("memory://"), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(db)
        db.commit()
        counts.extend(db.execute("SELECT count(*) FROM nexus_once").fetchone())

    await send(worker, orders(600))
    await drain(worker)
    db.execute(
        f"UPDATE nexus_once SET expires = {0 if type(db) is sqlite3.Connection else 'now()'}"
    )
    db.commit()
    await send(worker, orders(400))
    await drain(worker)
    steps = [before - after for before, after in pairwise(counts)]
    assert (counts[599], counts[-1], 100 < max(steps) < 250) == (600, 400, True)


async def test_a_prune_that_another_got_to_first_does_not_fail_the_transaction(postgresql):
    broker, worker = Postgresql(postgresql), Worker("memory://", retry=NEVER_AGAIN)
    broker.sql(f"CREATE SCHEMA {broker.schema}; {POSTGRESQL_TABLE}")
    broker.sql("INSERT INTO nexus_once VALUES (gen_random_uuid(), now(), 'old')")

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        with broker.connect() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            broker.sql("DELETE FROM nexus_once")
            ctx.once(db)

    await send(worker, orders(1))
    await drain(worker)
    assert (await left(worker), broker.sql("SELECT count(*) FROM nexus_once")) == ({}, [(1,)])


@pytest.mark.parametrize(
    ("batch", "keys", "complaint"),
    [(False, [None, None], "twice"), (True, ["all"], "must be a function of one message")],
)
async def test_a_use_that_would_lose_the_message_is_an_error(db, batch, keys, complaint):
    worker = Worker("memory://", retry=NEVER_AGAIN)

    async def ship(order, ctx):
        with db:
            for key in keys:
                await ctx.once(db, key)

    ship.__annotations__["order"] = list[Order] if batch else Order
    worker.handler(batch_wait=0)(ship)
    await send(worker, orders(1))
    await drain(worker)
    assert [complaint in each.error for each in await parked(worker)] == [True]


async def test_an_asker_is_told_when_its_message_was_handled_before(autojump_clock, db):
    worker = Worker("memory://")

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext) -> int:
        with db:
            await ctx.once(db, key=order.id)
        return order.id

    async with open_worker(worker), worker.async_producer() as producer:
        assert await producer.ask(Order(7)) == 7
        with pytest.raises(AskError, match="handled, but no reply"):
            await producer.ask(Order(7))


async def test_ids_that_a_new_queue_gives_out_again_are_told_apart():
    def id_of(place, message_id, sent_at, body=b""):
        delivery = Delivery(place, body, {}, message_id=message_id, sent_at=sent_at)
        records = Records("ship", [("kafka", "stock", "shop")], 1, takes_batch=False)
        return records.ids_for([Envelope(None, delivery)], None)

    assert id_of(17, None, 5) == id_of(40, "17", 5) != id_of(17, None, 900)
    assert id_of("0-17", "stock-0-17", 5) != id_of("0-17", "stock-0-17", 900)
    assert id_of(17, None, 5, b"of one file") != id_of(17, None, 5, b"of another")
    assert id_of(1, "1" * 32, 5) == id_of(2, "1" * 32, 900)
    for own in "123e4567-e89b-12d3-1456-426614174000", "invoice-2027-17":
        assert id_of(1, own, 5) == id_of(2, own, 900)
    entry = "stock-1798790000000-0"  # two Redis servers give it out in the same millisecond
    assert id_of(1, entry, 5, b"of one server") != id_of(1, entry, 5, b"of another")
    with pytest.raises(ConfigurationError, match="came without an id"):
        id_of("consumer-1", None, None)


async def test_a_role_that_may_not_create_the_table_is_told_what_to_run(postgresql):
    broker = Postgresql(postgresql)
    broker.sql(f"CREATE ROLE {broker.schema}; CREATE SCHEMA {broker.schema}")
    worker = Worker("memory://", retry=NEVER_AGAIN)

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        with broker.connect() as db:
            db.execute(f"SET ROLE {broker.schema}")
            ctx.once(db)

    await send(worker, orders(1))
    await drain(worker)
    assert "nexus-trio schema APP --once" in (await parked(worker))[0].error


# The test kit


async def bank(loop, path, *, blocking, once):
    @contextmanager
    def database():
        with closing(sqlite3.connect(path, check_same_thread=False)) as db:
            yield db

    endpoints = {
        "default": "kafka://127.0.0.1:1/orders?group=shop",
        "outbox": Endpoint("postgresql://127.0.0.1:1/shop", forward_to="default"),
    }
    worker, receipts = Worker(endpoints, loop=loop, retry=RetryPolicy(max_retries=20)), {}

    def save(order: Order, ctx: HandlerContext):
        with db:
            if once:
                ctx.once(db)
            db.execute("INSERT INTO shipped VALUES (?)", [order.id])
            ctx.send(Refund(order.id), to="outbox", connection=db)
            assert ctx.attempt > 1 or order.id % 3

    async def save_soon(order: Order, ctx: HandlerContext):
        await anyio.sleep(1)
        save(order, ctx)

    @worker.handler
    async def file(refund: Refund, ctx: HandlerContext):
        receipts[ctx.envelope.message_id] = refund.id

    worker.handler(save if blocking else save_soon)
    with database() as db:
        db.executescript("DROP TABLE IF EXISTS shipped; CREATE TABLE shipped (id)")
        async with open_worker(worker, faults=Faults(crashes=0.1, lost_acks=0.1)) as app:
            for order in orders(12):
                with db:
                    worker.producer().send(order, to="outbox", connection=db)
                    if order.id >= 10:
                        db.rollback()
            await app.wait_idle()
        assert shipped(db) == sorted(receipts.values()) == list(range(10))
        assert Counter(map(type, app.sent)) == {Order: 10, Refund: 10}
        assert set(map(type, app.handled)) == {Order, Refund}


@pytest.mark.parametrize(("blocking", "in_file"), [(False, False), (True, False), (False, True)])
def test_a_simulation_proves_a_handler_right_or_wrong(loop, tmp_path, blocking, in_file, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    path = tmp_path / "shop.db" if in_file else ":memory:"
    simulate(
        lambda: bank(loop, path, blocking=blocking, once=True), seeds=range(3 if in_file else 15)
    )
    with pytest.raises(AssertionError):
        simulate(lambda: bank(loop, path, blocking=blocking, once=False), seeds=range(15))


async def test_the_kit_refuses_what_the_real_broker_would(autojump_clock, db):
    worker = Worker("redis://127.0.0.1:1/orders")

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1), connection=db)

    async with open_worker(worker) as app:
        await app.send(Order(1))
        await app.wait_idle()
    assert "needs an endpoint on SQLite or PostgreSQL" in app.failed[0].error


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has no `autocommit`")
async def test_the_kit_refuses_a_connection_whose_commits_it_would_never_see(autojump_clock):
    worker = Worker("sqlite:///shop.db")

    @worker.handler
    async def file(refund: Refund):
        pass

    with closing(sqlite3.connect(":memory:", autocommit=False)) as db:
        async with open_worker(worker):
            with pytest.raises(ConfigurationError, match="autocommit=False"):
                worker.producer().send(Refund(1), connection=db)


async def test_in_the_kit_too_a_rollback_frees_a_unique_value(autojump_clock, db):
    worker = Worker("postgresql://127.0.0.1:1/shop")

    @worker.handler
    async def ship(order: Order): ...

    async with open_worker(worker) as app:
        send = partial(worker.producer().send, unique="a", connection=db)
        sent = [send(Order(1)), send(Order(2))]
        db.rollback()
        sent.append(send(Order(3)))
        db.commit()
        with db:
            sent.append(send(Order(4)))
        await app.wait_idle()
        sent.append(await app.send(Order(5), unique="a"))
    assert ([bool(id) for id in sent], app.handled) == (
        [True, False, True, False, False],
        [Order(3)],
    )
