"""A handler that keeps one connection, and fails after `ctx.once` without a rollback."""

import asyncio
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager

import anyio
import pytest
import sqlalchemy
import trio
from sqlalchemy.orm import registry

from nexus_trio import HandlerContext, RetryPolicy, Worker
from nexus_trio.testing import open_worker
from tests.support.brokers import Postgresql, Sqlite
from tests.support.connections import ASYNC, BLOCKING
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send
from tests.transactions.test_once import NEVER_AGAIN, send_copies, shipped

ONE_RETRY = RetryPolicy(max_retries=1, delay=0.01)
# Django's connections belong to a thread, and psycopg's is here without a `transaction()` block.
KEPT = {name: each for name, each in (BLOCKING | ASYNC).items() if "django" not in name} | {
    "sqlite3": (Sqlite, lambda broker: closing(sqlite3.connect(broker.path))),
    "psycopg": (Postgresql, lambda broker: broker.connect()),
}


class Shop:
    """A database with the table `shipped`, and a lifespan that keeps one connection to it."""

    def __init__(self, request, library):
        kind, self._open = KEPT[library]
        self._library, self.broker = library, kind(request.getfixturevalue(kind.fixture))
        if kind is Postgresql:
            self.broker.sql(f"CREATE SCHEMA {self.broker.schema}")
        with self.connect() as db:
            db.execute("CREATE TABLE shipped (id int)")

    @contextmanager
    def connect(self):
        is_file = isinstance(self.broker, Sqlite)
        db = sqlite3.connect(self.broker.path) if is_file else self.broker.connect()
        with closing(db), db:
            yield db

    def shipped(self):
        with self.connect() as db:
            return shipped(db)

    @asynccontextmanager
    async def lifespan(self):
        if self._library not in ASYNC:
            with self._open(self.broker) as db:
                yield db
        else:
            async with self._open(self.broker, autocommit=self._library == "asyncpg") as db:
                yield db

    async def execute(self, db, sql):
        if self._library == "asyncpg" and not db.is_in_transaction():
            await db.execute("BEGIN")
        await done(db.execute(sqlalchemy.text(sql) if "sqlalchemy" in self._library else sql))

    async def commit(self, db):
        await done(db.execute("COMMIT") if self._library == "asyncpg" else db.commit())


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.mark.parametrize("library", KEPT)
@pytest.mark.parametrize("ids", [[0], [0, 1, 2, 2, 1, 3]], ids=["alone", "among others"])
async def test_each_message_has_its_whole_effect_once(request, library, ids, caplog):
    shop = Shop(request, library)
    worker = Worker("memory://", loop="asyncio", retry=ONE_RETRY, lifespan=shop.lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await shop.execute(ctx.state, f"INSERT INTO shipped VALUES ({order.id})")
        await ctx.once(ctx.state)
        assert ctx.attempt > 1 or order.id not in (0, 3)
        await shop.execute(ctx.state, f"INSERT INTO shipped VALUES ({order.id + 10})")
        await shop.commit(ctx.state)

    await send_copies(worker, ids)
    await drain(worker)
    assert shop.shipped() == sorted({*ids, *(id + 10 for id in ids)})
    assert (await left(worker), "left its transaction open" in caplog.text) == ({}, True)


@pytest.mark.parametrize("library", KEPT)
async def test_a_lifespan_that_commits_at_its_end_saves_no_half_done_work(request, library):
    shop = Shop(request, library)

    @asynccontextmanager
    async def lifespan():
        async with shop.lifespan() as db:
            yield db
            await shop.commit(db)

    worker = Worker("memory://", loop="asyncio", retry=NEVER_AGAIN, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await shop.execute(ctx.state, "INSERT INTO shipped VALUES (1)")
        await ctx.once(ctx.state)
        raise ValueError("half done")

    await send(worker, orders(1))
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([], 1)


async def test_behind_pgbouncer_the_mark_is_seen_and_ends_with_its_transaction(request, pgbouncer):
    shop, settings = Shop(request, "psycopg"), []
    worker = Worker("memory://", retry=NEVER_AGAIN)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        db.execute(f"SET LOCAL search_path = {shop.broker.schema}")
        settings.extend(db.execute("SHOW default_transaction_read_only").fetchone())
        await ctx.once(db)
        db.execute(f"INSERT INTO shipped VALUES ({order.id})")
        assert order.id % 2 == 0
        db.commit()

    with pgbouncer.connect(autocommit=False) as db:  # commits at its end
        await send(worker, orders(10))
        await drain(worker)
    assert (shop.shipped(), settings) == ([0, 2, 4, 6, 8], ["off"] * 10)


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
@pytest.mark.parametrize("failure", ["error in SQL", "timeout"])
async def test_the_next_message_does_not_pay_for_it(request, library, failure, loop):
    shop = Shop(request, library)
    worker = Worker("memory://", loop=loop, retry=NEVER_AGAIN, lifespan=shop.lifespan)

    @worker.handler(timeout=1)
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(db := ctx.state)
        db.execute(f"INSERT INTO shipped VALUES ({order.id})")
        if order.id == 0:
            await anyio.sleep_forever() if failure == "timeout" else db.execute("SELECT nothing")
        db.commit()

    await send(worker, orders(3))
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([1, 2], 1)


@pytest.mark.parametrize("library", ["sqlalchemy-session-sqlite", "sqlalchemy-session-psycopg"])
async def test_a_session_forgets_the_objects_that_it_had_not_written_yet(request, library):
    shop, tables = Shop(request, library), registry()
    worker = Worker("memory://", retry=ONE_RETRY, lifespan=shop.lifespan)
    id = sqlalchemy.Column("id", sqlalchemy.Integer, primary_key=True)
    tables.map_imperatively(
        Shipment := type("Shipment", (), {}), sqlalchemy.Table("shipped", tables.metadata, id)
    )

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(ctx.state)
        ctx.state.add(Shipment(id=ctx.attempt))
        assert ctx.attempt > 1
        ctx.state.commit()

    await send(worker, orders(1))
    await drain(worker)
    assert shop.shipped() == [2]


@contextmanager
def in_the_thread(message, ctx):
    yield


@asynccontextmanager
async def on_the_loop(message, ctx):
    yield


@pytest.mark.parametrize("middleware", [[], [in_the_thread], [on_the_loop]])
@pytest.mark.parametrize("kind", ["def", "def batch", "async"])
async def test_on_sqlite_neither_the_queue_nor_a_later_commit_meets_it(
    tmp_path, loop, kind, middleware
):
    db = sqlite3.connect(tmp_path / "shop.db", check_same_thread=False)
    db.execute("CREATE TABLE shipped (id)")
    dsn = f"sqlite:///{tmp_path}/shop.db"
    worker = Worker(dsn, loop=loop, retry=NEVER_AGAIN, middleware=middleware)

    def ship(order: Order, ctx: HandlerContext):
        ctx.once(db)
        db.execute("INSERT INTO shipped VALUES (1)")
        raise ValueError("half done")

    def ship_many(batch: list[Order], ctx: HandlerContext):
        ship(batch, ctx)

    async def ship_soon(order: Order, ctx: HandlerContext):
        ship(order, ctx)

    worker.handler({"def": ship, "def batch": ship_many, "async": ship_soon}[kind])
    with closing(db):
        await send(worker, orders(1))
        with trio.fail_after(30):
            await drain(worker, poll_interval=0.01)
        db.commit()
        assert (shipped(db), ["half done" in f.error for f in await parked(worker)]) == ([], [True])


async def test_a_connection_of_another_thread_is_rolled_back_by_its_next_call():
    worker = Worker("memory://", loop="asyncio", retry=ONE_RETRY)
    own_thread = ThreadPoolExecutor(1)
    db = own_thread.submit(sqlite3.connect, ":memory:").result()

    def save(ctx):
        db.execute("CREATE TABLE IF NOT EXISTS shipped (id)")
        ctx.once(db)
        db.execute("INSERT INTO shipped VALUES (?)", [ctx.attempt])
        assert ctx.attempt > 1
        db.commit()

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await asyncio.wrap_future(own_thread.submit(save, ctx))

    with own_thread:
        await send(worker, orders(1))
        await drain(worker)
        assert own_thread.submit(shipped, db).result() == [2]
        own_thread.submit(db.close)


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
async def test_a_call_that_commits_and_then_fails_is_not_applied_again(request, library):
    shop = Shop(request, library)
    worker = Worker("memory://", retry=ONE_RETRY, lifespan=shop.lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(db := ctx.state)
        db.execute("INSERT INTO shipped VALUES (1)")
        db.commit()
        raise ValueError("too late")

    await send(worker, orders(1))
    await drain(worker)
    assert (shop.shipped(), await left(worker)) == ([1], {})


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
async def test_a_transaction_that_the_next_user_of_a_pool_began_is_left_alone(request, library):
    shop, calls = Shop(request, library), []
    worker = Worker("memory://", retry=NEVER_AGAIN, lifespan=shop.lifespan)
    handed_on, failed = trio.Event(), trio.Event()

    @worker.handler(concurrency=2)
    async def ship(order: Order, ctx: HandlerContext):
        calls.append(order.id)
        await ctx.once(db := ctx.state)
        if len(calls) == 1:
            db.rollback()
            await handed_on.wait()
            failed.set()
            raise ValueError("after its connection went to the other call")
        db.execute("INSERT INTO shipped VALUES (1)")
        handed_on.set()
        await failed.wait()
        await ctx.once(db, key="another")
        db.commit()

    await send(worker, orders(2))
    await drain(worker)
    assert (shop.shipped(), len(calls)) == ([1], 2)


@pytest.mark.parametrize("next_user", ["calls once", "has only begun"])
async def test_the_next_user_of_an_asyncpg_connection_is_not_disturbed(request, next_user):
    shop = Shop(request, "asyncpg")
    worker = Worker("memory://", loop="asyncio", retry=NEVER_AGAIN, lifespan=shop.lifespan)
    given_up, handed_on, failed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @worker.handler(concurrency=2)
    async def ship(order: Order, ctx: HandlerContext):
        if order.id == 0:
            async with ctx.state.transaction():
                await ctx.once(ctx.state)
            given_up.set()
            await handed_on.wait()
            failed.set()
            raise ValueError("after its connection went to the other call")
        await given_up.wait()
        async with ctx.state.transaction():
            if next_user == "calls once":
                await ctx.once(ctx.state)
            handed_on.set()
            await failed.wait()
            await ctx.state.execute("INSERT INTO shipped VALUES (1)")  # refused beside a query

    await send(worker, orders(2))
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([1], 1)


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
async def test_a_test_may_hold_a_transaction_around_all_its_calls(request, library, autojump_clock):
    worker = Worker("memory://", retry=ONE_RETRY)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        db.execute("SAVEPOINT call")
        try:
            await ctx.once(db, key=order.id)
            db.execute(f"INSERT INTO shipped VALUES ({order.id})")
            assert ctx.attempt > 1
        except BaseException:
            db.execute("ROLLBACK TO call")
            raise
        finally:
            db.execute("RELEASE call")

    with Shop(request, library).connect() as db:
        db.execute("INSERT INTO shipped VALUES (0)")
        async with open_worker(worker) as app:
            for id in 1, 2, 1:
                await app.send(Order(id))
                await app.wait_idle()
        assert shipped(db) == [0, 1, 2]
