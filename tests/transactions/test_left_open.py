"""A handler that keeps one connection, and fails after `ctx.once` without a rollback."""

import asyncio
import inspect
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext

import anyio
import pytest
import sqlalchemy
import trio
from sqlalchemy.orm import Session, registry

from nexus_trio import HandlerContext, RetryPolicy, Worker
from tests.support.brokers import Note, Postgresql, Sqlite
from tests.support.connections import ASYNC, BLOCKING
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send
from tests.transactions.test_once import NEVER_AGAIN, send_copies, shipped

ONE_RETRY = RetryPolicy(max_retries=1, delay=0.01)
# Django and asyncpg begin a transaction only in a block, and psycopg is here without one.
IN_BLOCKS = ("django-sqlite", "django-postgresql", "asyncpg")
KEPT = {name: each for name, each in (BLOCKING | ASYNC).items() if name not in IN_BLOCKS} | {
    "sqlite3": (
        Sqlite,
        lambda broker: closing(sqlite3.connect(broker.path, check_same_thread=False)),
    ),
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
            async with self._open(self.broker) as db:
                yield db

    async def execute(self, db, sql):
        await done(db.execute(sqlalchemy.text(sql) if "sqlalchemy" in self._library else sql))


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
        await done(ctx.state.commit())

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
            await done(db.commit())

    worker = Worker("memory://", loop="asyncio", retry=NEVER_AGAIN, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await shop.execute(ctx.state, "INSERT INTO shipped VALUES (1)")
        await ctx.once(ctx.state)
        await ctx.once(ctx.state, key="a second one")
        raise ValueError("half done")

    await send(worker, orders(1))
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([], 1)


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
    worker = Worker(
        dsn, loop=loop, retry=NEVER_AGAIN, middleware=middleware, lifespan=lambda: nullcontext(db)
    )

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


# What must not be rolled back


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
@pytest.mark.parametrize("who_calls_once", ["the handler", "its helper"])
@pytest.mark.parametrize("helper", ["thread", "task"])
async def test_work_that_outlives_its_call_is_saved_whole(request, library, who_calls_once, helper):
    shop = Shop(request, library)
    worker = Worker("memory://", loop="asyncio", retry=NEVER_AGAIN, lifespan=shop.lifespan)
    begun, go_on, helpers = threading.Event(), threading.Event(), []

    def begin(ctx):
        ctx.once(ctx.state)
        ctx.state.execute("INSERT INTO shipped VALUES (1)")
        begun.set()

    def finish(ctx):
        ctx.state.execute("INSERT INTO shipped VALUES (2)")
        ctx.state.commit()

    def in_a_thread(ctx):
        begun.is_set() or begin(ctx)
        go_on.wait(30)
        finish(ctx)

    async def in_a_task(ctx):
        begun.is_set() or begin(ctx)
        await wait_for(go_on)
        finish(ctx)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        if order.id == 1:
            go_on.set()
            await helpers.pop()
            return
        if who_calls_once == "the handler":
            begin(ctx)
        if helper == "task":
            helpers.append(asyncio.create_task(in_a_task(ctx)))
        else:
            helpers.append(asyncio.get_running_loop().run_in_executor(None, in_a_thread, ctx))
        await wait_for(begun)
        raise ValueError("as if it had timed out")

    await send(worker, orders(2))
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([1, 2], 1)


async def wait_for(event):
    while not event.is_set():
        await anyio.sleep(0.005)


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
async def test_a_thread_that_a_trio_handler_abandons_keeps_its_transaction(request, library):
    shop = Shop(request, library)
    worker = Worker("memory://", retry=NEVER_AGAIN, lifespan=shop.lifespan)
    go_on, saved = threading.Event(), threading.Event()

    def save(ctx, scope):
        ctx.once(db := ctx.state)
        db.execute("INSERT INTO shipped VALUES (1)")
        trio.from_thread.run_sync(scope.cancel)
        go_on.wait(30)
        db.execute("INSERT INTO shipped VALUES (2)")
        db.commit()
        saved.set()

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        if order.id == 0:
            with trio.CancelScope() as scope:
                await trio.to_thread.run_sync(save, ctx, scope, abandon_on_cancel=True)
            raise ValueError("as if it had timed out")
        go_on.set()
        await wait_for(saved)

    await send(worker, orders(2))
    await drain(worker)
    assert shop.shipped() == [1, 2]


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


@pytest.mark.parametrize("shared_by", ["two calls", "two handlers", "an actor"])
async def test_a_transaction_of_the_next_user_is_left_alone(request, shared_by):
    shop = Shop(request, "sqlite3")
    worker = Worker("memory://", retry=NEVER_AGAIN, lifespan=shop.lifespan)
    given_up, handed_on, failed = trio.Event(), trio.Event(), trio.Event()

    async def next_user(db):
        await given_up.wait()
        with db:
            db.execute("INSERT INTO shipped VALUES (1)")
            handed_on.set()
            await failed.wait()
            await trio.sleep(0)

    @worker.handler(concurrency=2 if shared_by == "two calls" else 1)
    async def ship(order: Order, ctx: HandlerContext):
        if order.id == 1:
            return await next_user(ctx.state)
        with ctx.state:
            await ctx.once(ctx.state)
        given_up.set()
        await handed_on.wait()
        failed.set()
        raise ValueError("after its connection went to the other")

    async def handle(note: Note, ctx: HandlerContext):
        await next_user(ctx.state)

    async def act(ctx, db):
        async for _ in ctx:
            await next_user(db)

    if shared_by == "two handlers":
        worker.handler(handle)
    elif shared_by == "an actor":
        worker.actor(Note)(act)
    await send(worker, [Order(0), Order(1) if shared_by == "two calls" else Note(1)])
    await drain(worker)
    assert (shop.shipped(), len(await parked(worker))) == ([1], 1)


async def test_a_connection_from_a_pool_is_never_touched():
    db, statements = sqlite3.connect(":memory:"), []
    worker = Worker("memory://", retry=NEVER_AGAIN, lifespan=lambda: nullcontext([db]))

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        with db:
            await ctx.once(db)
        db.execute("BEGIN")  # as the pool's next user would
        db.set_trace_callback(statements.append)
        raise ValueError("too late")

    with closing(db):
        await send(worker, orders(1))
        await drain(worker)
        assert (db.in_transaction, statements) == (True, [])


@pytest.mark.parametrize("library", ["sqlite3", "psycopg"])
@pytest.mark.parametrize("fails", ["in its savepoint", "after it"])
async def test_a_test_may_hold_a_transaction_around_all_its_calls(request, library, fails):
    shop = Shop(request, library)

    @asynccontextmanager
    async def lifespan():
        with shop.connect() as db:
            db.execute("INSERT INTO shipped VALUES (9)")
            yield db

    worker = Worker("memory://", retry=ONE_RETRY, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        (db := ctx.state).execute("SAVEPOINT call")
        try:
            await ctx.once(db)
            db.execute(f"INSERT INTO shipped VALUES ({order.id})")
            assert ctx.attempt > 1 or fails == "after it"
        except BaseException:
            db.execute("ROLLBACK TO call")
            raise
        finally:
            db.execute("RELEASE call")
        assert ctx.attempt > 1

    await send(worker, orders(2))
    await drain(worker)
    assert shop.shipped() == [0, 1, 9]


async def test_a_session_that_has_joined_a_tests_transaction_keeps_it(request):
    shop = Shop(request, "sqlalchemy-psycopg")

    @asynccontextmanager
    async def lifespan():
        async with shop.lifespan() as db:
            await shop.execute(db, "INSERT INTO shipped VALUES (9)")
            yield Session(db)

    worker = Worker("memory://", retry=ONE_RETRY, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        with ctx.state.begin_nested():
            await ctx.once(ctx.state)
            await shop.execute(ctx.state, "INSERT INTO shipped VALUES (1)")
            assert ctx.attempt > 1
        ctx.state.commit()

    await send(worker, orders(1))
    await drain(worker)
    assert shop.shipped() == [1, 9]


async def test_a_lost_connection_is_not_taken_for_a_forgotten_rollback(request, caplog):
    shop = Shop(request, "psycopg")
    worker = Worker("memory://", retry=NEVER_AGAIN, lifespan=shop.lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        with ctx.state.transaction():
            await ctx.once(ctx.state)
            ctx.state.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    await send(worker, orders(1))
    await drain(worker)
    assert (len(await parked(worker)), "left its transaction" in caplog.text) == (1, False)
