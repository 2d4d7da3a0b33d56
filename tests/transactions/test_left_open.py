"""A handler that keeps one connection, and fails after `ctx.once` without a rollback."""

import inspect
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext

import anyio
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from nexus_trio import HandlerContext, RetryPolicy, Worker
from tests.support.brokers import Postgresql, Sqlite
from tests.support.connections import ASYNC, BLOCKING
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send
from tests.transactions.test_once import NEVER_AGAIN, send_copies, shipped

FORGOT = "an earlier call failed after ctx.once and did not roll back"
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
@pytest.mark.parametrize("ids", [[0], [0, 1, 2]], ids=["its own retry", "other messages"])
async def test_no_later_call_commits_the_half_or_is_acked_for_it(request, library, ids):
    shop, has_failed = Shop(request, library), []

    @asynccontextmanager
    async def lifespan():
        async with shop.lifespan() as db:
            yield db
            await done(db.rollback())  # as closing it would, where the block would commit

    worker = Worker("memory://", loop="asyncio", retry=ONE_RETRY, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(ctx.state)
        await shop.execute(ctx.state, f"INSERT INTO shipped VALUES ({order.id})")
        if not has_failed:
            has_failed.append(order)
            raise ValueError("half done")
        await shop.execute(ctx.state, f"INSERT INTO shipped VALUES ({order.id + 10})")
        await done(ctx.state.commit())

    await send_copies(worker, ids)
    await drain(worker)
    assert [FORGOT in each.error for each in await parked(worker)] == [True] * len(ids)
    assert shop.shipped() == []

    await send_copies(worker, ids)
    await drain(worker)
    assert shop.shipped() == [*ids, *(id + 10 for id in ids)]


@contextmanager
def in_the_thread(message, ctx):
    yield


@asynccontextmanager
async def on_the_loop(message, ctx):
    yield


@pytest.mark.parametrize("middleware", [[], [in_the_thread], [on_the_loop]])
@pytest.mark.parametrize("kind", ["def", "def batch", "async", "timeout"])
async def test_another_handler_is_stopped_too_and_its_rollback_is_the_cure(
    request, loop, kind, middleware
):
    shop = Shop(request, "sqlite3")
    worker = Worker(
        "memory://", loop=loop, retry=NEVER_AGAIN, middleware=middleware, lifespan=shop.lifespan
    )

    def begin(ctx):
        ctx.once(ctx.state)
        ctx.state.execute("INSERT INTO shipped VALUES (0)")

    def ship(order: Order, ctx: HandlerContext):
        begin(ctx)
        raise ValueError("half done")

    def ship_many(batch: list[Order], ctx: HandlerContext):
        ship(batch, ctx)

    async def ship_soon(order: Order, ctx: HandlerContext):
        ship(order, ctx)

    async def ship_never(order: Order, ctx: HandlerContext):
        begin(ctx)
        await anyio.sleep_forever()

    handlers = {"def": ship, "def batch": ship_many, "async": ship_soon, "timeout": ship_never}
    worker.handler(timeout=0.1 if kind == "timeout" else 60)(handlers[kind])

    @worker.handler
    async def refund(refund: Refund, ctx: HandlerContext):
        with ctx.state as db:
            await ctx.once(db)
            db.execute("INSERT INTO shipped VALUES (?)", [refund.id])

    await send(worker, [Order(0), Refund(1), Refund(2)], key="in this order")
    await drain(worker)
    assert [FORGOT in each.error for each in await parked(worker)] == [False, True]
    assert shop.shipped() == [2]


# What must not be taken for it


@pytest.mark.parametrize("library", KEPT)
@pytest.mark.parametrize("ends_with", ["commit", "rollback"])
async def test_a_failed_call_that_ended_its_transaction_stops_nobody(request, library, ends_with):
    shop = Shop(request, library)
    worker = Worker("memory://", loop="asyncio", retry=ONE_RETRY, lifespan=shop.lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.once(db := ctx.state)
        await shop.execute(db, f"INSERT INTO shipped VALUES ({order.id})")
        if ctx.attempt > 1:
            return await done(db.commit())
        await done(getattr(db, ends_with)())
        await shop.execute(db, "DELETE FROM shipped WHERE id = 99")  # this begins another
        raise ValueError("too late")

    await send(worker, orders(3))
    await drain(worker)
    assert (shop.shipped(), await left(worker)) == ([0, 1, 2], {})


async def test_a_failed_calls_connection_is_not_touched():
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
