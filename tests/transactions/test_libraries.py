"""`send(connection=)` and `ctx.once` on each library's connection."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import psycopg
import pytest
import trio

from nexus_trio import (
    AsyncProducer,
    ConfigurationError,
    HandlerContext,
    Outgoing,
    Producer,
    RetryPolicy,
    Worker,
)
from nexus_trio.worker import sending
from tests.support.brokers import Note, Postgresql, Sqlite, assert_counts, notes, numbers, take
from tests.support.connections import ASYNC, BLOCKING, with_asyncpg, with_psycopg, with_sqlite3
from tests.support.messages import Order
from tests.support.workers import drain, left, parked, send

ODD = "100% ? $1 :name \0 ' é"


class Library:
    def __init__(self, request):
        self._kind, self._open = (BLOCKING | ASYNC)[request.param]
        self.is_async = request.param in ASYNC
        self._place = request.getfixturevalue(self._kind.fixture)
        self.broker = self._kind(self._place)

    def open(self, broker=None, **options):
        return self._open(broker or self.broker, **options)

    def send(self, method, *args, to=None, roll_back=False, **options):
        """In a transaction of its own."""

        async def on_asyncio():
            async with self.open() as db, AsyncProducer(to or self.broker.dsn) as producer:
                sent.append(await getattr(producer, method)(*args, connection=db, **options))
                assert not roll_back

        sent = []
        with suppress(AssertionError):
            if self.is_async:
                asyncio.run(on_asyncio())
            else:
                with self.open() as db, Producer(to or self.broker.dsn) as producer:
                    sent.append(getattr(producer, method)(*args, connection=db, **options))
                    assert not roll_back
        return sent[0]


@pytest.fixture(params=[*BLOCKING, *ASYNC])
def library(request):
    return Library(request)


def test_a_message_is_queued_if_and_only_if_the_transaction_commits(library):
    library.send("send", Note(9), roll_back=True)  # the first use, when there are no tables
    ids = [library.send("send", Note(0, ODD), key=ODD, headers={"odd": ODD})]
    library.send("send_many", notes(3), key=ODD, roll_back=True)
    ids += library.send("send_many", notes(3)[1:], key=ODD)
    library.send("send", Note(8), delay=600)

    async def check():
        async with library.broker.open() as transport:
            await assert_counts(transport, ready=3, delayed=1)
            found = await take(transport, 3)
        assert (numbers(found), [each.message_id for each in found]) == ([0, 1, 2], ids)
        assert (found[0].key, found[0].headers["odd"]) == (ODD.encode(), ODD)

    trio.run(check)


def bank(library, **how):
    """Its handler sends a receipt in its transaction, and the first attempt fails after that."""
    worker = Worker(library.broker.dsn, loop="asyncio", retry=RetryPolicy(max_retries=1, delay=0))
    receipts = []

    def blocking(note: Note, ctx: HandlerContext):
        with library.open(**how) as db:
            ctx.once(db)
            ctx.send(Order(note.number), connection=db)
            assert ctx.attempt == 2

    async def awaiting(note: Note, ctx: HandlerContext):
        async with library.open(**how) as db:
            await ctx.once(db)
            await ctx.send(Order(note.number), connection=db)
            assert ctx.attempt == 2

    @worker.handler
    async def file(order: Order):
        receipts.append(order.id)

    async def run(*ids):
        async with worker.connect() as transport:
            copies = [Outgoing(b'{"number": %d}' % n, {"type": "Note"}, None, f"m{n}") for n in ids]
            await transport.publish(copies)
        await drain(worker, poll_interval=0.01)
        return sorted(receipts), [each.error for each in await parked(worker)]

    worker.handler(concurrency=3)(awaiting if library.is_async else blocking)
    return run


async def test_copies_of_a_message_have_one_effect(library):
    assert await bank(library)(1, 1, 1, 2, 3, 2) == ([1, 2, 3], [])


async def test_once_outside_a_transaction_is_an_error(library):
    receipts, [error] = await bank(library, autocommit=True)(1)
    assert (receipts, "needs a connection that is in a transaction" in error) == ([], True)


def test_a_connection_to_another_database_is_refused(library, postgresql, tmp_path):
    (tmp_path / "other").mkdir()
    postgresql.sql(f"CREATE DATABASE {(name := Postgresql(postgresql).schema)}")
    elsewhere = library.broker.dsn.replace("/postgres?", f"/{name}?")
    if isinstance(library.broker, Sqlite):
        elsewhere = Postgresql(postgresql).dsn
    for _ in "without", "with tables of its own":
        for dsn in Sqlite(tmp_path / "other").dsn, elsewhere:
            with pytest.raises(ConfigurationError, match="but the connection is to"):
                library.send("send", Note(1), to=dsn)
        library.send("send", Note(1))


def test_a_send_in_autocommit_is_queued_at_once(tmp_path):
    worker = Worker((broker := Sqlite(tmp_path)).dsn)
    with with_sqlite3(broker, autocommit=True) as db:
        worker.producer().send(Note(1), connection=db)
        assert trio.run(left, worker) == {"ready": 1}


def test_a_producer_outlives_a_database_that_is_made_anew(postgresql):
    broker = Postgresql(postgresql)
    with Producer(broker.dsn) as producer, with_psycopg(broker, autocommit=True) as db:
        producer.send(Note(1), connection=db)
        db.execute(f"DROP SCHEMA {broker.schema} CASCADE")
        with pytest.raises(ConfigurationError):
            producer.send(Note(2), connection=db)
        producer.send(Note(3), connection=db)
    assert broker.sql("SELECT count(*) FROM nexus_messages") == [(1,)]


@pytest.mark.parametrize(
    ("dsn", "connection", "complaint"),
    [
        ("sqlite:///{}/q.db", object(), "must be a connection of sqlite3"),
        ("sqlite:///{}/q.db", SimpleNamespace(), "and not types.SimpleNamespace"),
        ("redis://127.0.0.1:1/q", None, r"Endpoint\(database_dsn, forward_to='default'\)"),
        ("memory://", None, "needs an endpoint on SQLite or PostgreSQL"),
    ],
)
def test_what_cannot_join_a_transaction_is_refused(tmp_path, dsn, connection, complaint):
    with with_sqlite3(Sqlite(tmp_path)) as db, pytest.raises(ConfigurationError, match=complaint):
        Producer(dsn.format(tmp_path)).send(Note(1), connection=connection or db)


def test_an_async_connection_needs_an_async_producer(postgresql):
    async def main():
        async with with_asyncpg(broker := Postgresql(postgresql)) as db:
            Producer(broker.dsn).send(Note(1), connection=db)

    with pytest.raises(ConfigurationError, match="use AsyncProducer"):
        asyncio.run(main())


async def use_twice(dsn, db, transaction):
    """Gives what a handler sent for two copies of an order, and the errors."""
    worker, sent = Worker(dsn, retry=RetryPolicy(max_retries=0)), []

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        with transaction():
            ctx.once(db, key=order.id)
            ctx.send(Note(order.id), connection=db)

    @worker.handler
    async def file(note: Note):
        sent.append(note.number)

    await send(worker, [Order(1), Order(1)])
    await drain(worker, poll_interval=0.01)
    return sent, [each.error for each in await parked(worker)]


async def test_the_programs_row_factory_is_left_out_of_it(tmp_path):
    broker = Sqlite(tmp_path)
    with closing(sqlite3.connect(broker.path, check_same_thread=False)) as db:
        db.row_factory = lambda cursor, row: SimpleNamespace(values=row)
        assert await use_twice(broker.dsn, db, lambda: db) == ([1], [])


class Traced:
    """As the instrumentations of OpenTelemetry and Datadog wrap a connection."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    @property
    def __class__(self):
        return type(self._wrapped)

    def __getattr__(self, name):
        return getattr(self._wrapped, name)


async def test_a_connection_may_be_wrapped(tmp_path):
    broker = Sqlite(tmp_path)
    with closing(sqlite3.connect(broker.path, check_same_thread=False)) as db:
        assert await use_twice(broker.dsn, Traced(db), lambda: db) == ([1], [])


async def test_nothing_is_prepared_on_the_programs_connection(postgresql):
    """A program may choose this cursor because its PgBouncer cannot keep prepared statements."""
    broker = Postgresql(postgresql)
    with broker.connect(autocommit=True, cursor_factory=psycopg.ClientCursor) as db:
        db.prepare_threshold = 0
        assert await use_twice(broker.dsn, db, db.transaction) == ([1], [])
        Producer(broker.dsn).send(Note(2), connection=db)  # a rollback forgets what was prepared
        assert db.execute("SELECT statement FROM pg_prepared_statements").fetchall() == []


@pytest.mark.parametrize("in_transaction", [True, False])
async def test_a_pipeline_counts_only_with_a_transaction(postgresql, in_transaction):
    broker = Postgresql(postgresql)

    @contextmanager
    def pipeline():
        with db.pipeline(), db.transaction() if in_transaction else nullcontext():
            db.execute("SELECT 1")
            yield

    with broker.connect(autocommit=True) as db:
        sent, errors = await use_twice(broker.dsn, db, pipeline)
    refused = ["needs a connection that is in a transaction" in each for each in errors]
    assert (sent, refused) == (([1], []) if in_transaction else ([], [True, True]))


@pytest.mark.parametrize("how", ["send", "ask"])
@pytest.mark.parametrize("first", ["once", "write"])
async def test_a_plain_send_does_not_wait_for_the_handlers_own_lock(
    tmp_path, monkeypatch, first, how
):
    monkeypatch.setattr(sending, "LOCK_SECONDS", 0.1)
    worker = Worker((broker := Sqlite(tmp_path)).dsn, retry=RetryPolicy(max_retries=0))

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        with with_sqlite3(broker) as db:
            ctx.once(db) if first == "once" else db.execute("BEGIN IMMEDIATE")
            getattr(ctx, how)(Note(1))

    await send(worker, [Order(1)])
    await drain(worker, poll_interval=0.01)
    assert ["connection=" in each.error for each in await parked(worker)] == [True]


async def test_a_send_after_the_commit_waits_for_the_connections_next_user(tmp_path):
    worker, sent = Worker((broker := Sqlite(tmp_path)).dsn, retry=RetryPolicy(max_retries=0)), []

    async def commit_soon(db):
        await trio.sleep(0.05)
        db.commit()

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        with with_sqlite3(broker) as db:
            await ctx.once(db)
            db.commit()
            db.execute("BEGIN IMMEDIATE")  # as another call would, that got it from a pool
            async with trio.open_nursery() as nursery:
                nursery.start_soon(commit_soon, db)
                await ctx.send(Note(1))

    @worker.handler
    async def file(note: Note):
        sent.append(note)

    await send(worker, [Order(1)])
    await drain(worker, poll_interval=0.01)
    assert sent == [Note(1)]


def test_a_rollback_frees_a_unique_value(library):
    sent = [library.send("send", Note(n), unique=ODD, roll_back=n == 0) for n in range(3)]
    with Producer(library.broker.dsn) as producer:
        sent.append(producer.send(Note(3), unique=ODD))
    assert [bool(id) for id in sent] == [True, True, False, False]
    assert library.broker.sql("SELECT message_id FROM nexus_messages") == [(sent[1],)]


@pytest.mark.parametrize("commits", [False, True])
async def test_a_send_waits_for_the_transaction_that_has_its_value(postgresql, commits):
    broker, results = Postgresql(postgresql), []

    async def send_again():
        results.append(await producer.send(Note(2), unique="a"))

    async with AsyncProducer(broker.dsn) as producer:
        with broker.connect() as db:
            await producer.send(Note(1), unique="a", connection=db)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send_again)
                assert all([await producer.send(Note(n), unique=n) for n in range(10)])
                assert results == []
                db.commit() if commits else db.rollback()
    assert [id is None for id in results] == [commits]


def test_the_first_send_ever_works_in_a_transaction_with_an_older_snapshot(postgresql):
    broker = Postgresql(postgresql)
    with broker.connect() as db, Producer(broker.dsn) as producer:
        db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        db.execute("SELECT 1")
        id = producer.send(Note(1), connection=db)
    assert broker.sql("SELECT message_id FROM nexus_messages") == [(id,)]
