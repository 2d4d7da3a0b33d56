"""Middleware, carried headers, and the ways to say when a message is due."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

import anyio
import pytest
import trio
import trio.testing

from nexus_trio import (
    ConfigurationError,
    HandlerContext,
    MessageRetried,
    RetryAfter,
    RetryPolicy,
    Worker,
)
from nexus_trio.testing import simulate
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send

path = ContextVar("path", default="")
ONCE = RetryPolicy(max_retries=0)


def tracer(name, steps):
    """A lower-case name gives a plain context manager, and an upper-case one an async one."""

    @contextmanager
    def plain(message, ctx):
        token = path.set(path.get() + name)
        steps.append((name, threading.get_ident()))
        try:
            yield
        except ValueError:
            steps.append((f"{name} saw it after {path.get()}", threading.get_ident()))
            raise
        finally:
            path.reset(token)

    @asynccontextmanager
    async def waiting(message, ctx):
        await anyio.lowlevel.checkpoint()
        with plain(message, ctx):
            yield
        await anyio.lowlevel.checkpoint()

    return plain if name.islower() else waiting


@pytest.mark.parametrize("chain", ["a", "A", "ab", "Ab", "aB", "AbC"])
@pytest.mark.parametrize("kind", ["async", "def", "wrapped"])
async def test_middleware_nests_shares_the_context_and_sees_the_error(loop, kind, chain):
    steps = []
    worker = Worker(
        "memory://", loop=loop, retry=ONCE, middleware=[tracer(name, steps) for name in chain]
    )

    def blocking(order: Order):
        steps.append((path.get(), threading.get_ident()))
        raise ValueError

    async def waiting(order: Order):
        blocking(order)

    def wrapped(order: Order):
        return waiting(order)

    worker.handler({"async": waiting, "def": blocking, "wrapped": wrapped}[kind])
    await send(worker, orders(1))
    await drain(worker)

    ways_out = [f"{chain[n]} saw it after {chain[: n + 1]}" for n in reversed(range(len(chain)))]
    assert [text for text, _ in steps] == [*chain, chain, *ways_out]
    del steps[len(chain)]
    in_thread = {thread for text, thread in steps if kind != "async" and text[0].islower()}
    on_loop = {thread for text, thread in steps if kind == "async" or text[0].isupper()}
    own = threading.current_thread()
    assert len(in_thread) <= 1
    assert not in_thread & {own.ident, *on_loop}
    assert [thread == own.ident for thread in on_loop] in ([], [loop == "trio"])
    assert [each.error for each in await parked(worker)] == ["ValueError"]


async def test_plain_middleware_is_called_in_the_thread_of_a_def_handler(
    loop,
):
    threads = set()

    def factory(message, ctx):
        threads.add(threading.get_ident())
        return suppress(ValueError)

    worker = Worker("memory://", loop=loop, middleware=[factory])

    @worker.handler
    def ship(order: Order):
        threads.add(threading.get_ident())
        raise ValueError

    await send(worker, orders(1))
    await drain(worker)
    assert (len(threads), await left(worker)) == (1, {})


async def wait_behind_plain_middleware():
    @asynccontextmanager
    async def slow(message, ctx):
        await anyio.sleep(10)
        yield
        await anyio.sleep(10)

    worker, seen = Worker("memory://", middleware=[tracer("a", []), slow]), []

    @worker.handler(concurrency=2)
    def handle(order: Order):
        seen.append(trio.from_thread.run_sync(trio.current_time))

    await send(worker, orders(2))
    await drain(worker)
    assert (seen, anyio.current_time()) == (
        [pytest.approx(10, abs=1)] * 2,
        pytest.approx(20, abs=1),
    )


def test_middleware_that_waits_behind_a_plain_one_passes_in_virtual_time():
    trio.run(wait_behind_plain_middleware, clock=trio.testing.MockClock(autojump_threshold=0))
    simulate(wait_behind_plain_middleware, seeds=range(3))


async def test_the_ack_waits_for_middleware_whose_error_fails_the_attempt(loop, autojump_clock):
    seen, events = [], []

    @asynccontextmanager
    async def transaction(batch, ctx):
        yield
        await anyio.sleep(5)
        seen.append((batch, ctx.attempt, len(worker.endpoints["default"].options["broker"].leased)))
        assert ctx.attempt > 1

    worker = Worker("memory://", loop=loop, middleware=[transaction], events=events.append)

    @worker.handler
    async def save(batch: list[Order]):
        pass

    await send(worker, orders(1), headers={"a": "b"})
    await drain(worker)
    assert seen == [([Order(0)], attempt, 1) for attempt in (1, 2)]
    [retried] = [each for each in events if isinstance(each, MessageRetried)]
    assert (type(retried.exception), retried.envelope.headers["a"]) == (AssertionError, "b")


async def test_middleware_sees_a_timeout_and_a_send_that_was_not_awaited(loop, autojump_clock):
    errors = []

    @contextmanager
    def watch(message, ctx):
        try:
            yield
        except BaseException as error:
            errors.append(type(error))
            raise

    worker = Worker("memory://", loop=loop, retry=ONCE, middleware=[watch])

    @worker.handler(timeout=5)
    async def ship(order: Order, ctx: HandlerContext):
        await anyio.sleep(10) if order.id else ctx.send(Order(9)).close()

    await send(worker, orders(2))
    await drain(worker)
    assert errors == [RuntimeError, trio.Cancelled if loop == "trio" else asyncio.CancelledError]
    assert "it took more than 5 s" in (await parked(worker))[1].error


async def undecorated(message, ctx):
    yield


@pytest.mark.parametrize("given", [[undecorated], [lambda message: None], [5], undecorated])
def test_what_cannot_be_middleware_is_refused_at_once(given):
    with pytest.raises(ConfigurationError, match="middleware"):
        Worker("memory://", middleware=given)


async def test_middleware_that_gives_no_context_manager_is_named(
    loop,
):
    worker = Worker("memory://", loop=loop, retry=ONCE, middleware=[lambda message, ctx: None])

    @worker.handler
    async def ship(order: Order):
        pytest.fail("it must not run unwrapped")

    await send(worker, orders(1))
    await drain(worker)
    assert "<lambda> returned NoneType" in (await parked(worker))[0].error


# Carried headers


@pytest.mark.parametrize(
    ("ids", "own", "carried"),
    [
        (["r1"], None, {"X-Request-Id": "r1"}),
        (["r1", "r1"], None, {"X-Request-Id": "r1"}),
        (["r1", "r2"], None, {}),
        (["r1"], {"x-request-id": "new"}, {"x-request-id": "new"}),
    ],
    ids=["one", "a batch that agrees", "a batch that differs", "the send's own"],
)
async def test_named_headers_are_carried_to_the_next_message(
    loop, autojump_clock, ids, own, carried
):
    worker, seen = Worker("memory://", loop=loop, carry_headers=["x-request-ID"]), []

    @worker.handler
    async def cancel(batch: list[Order], ctx: HandlerContext):
        await ctx.send(Refund(1), headers=own)

    @worker.handler
    async def pay(refund: Refund, ctx: HandlerContext):
        seen.append(ctx.envelope.headers)

    for id in ids:
        await send(worker, orders(1), headers={"X-Request-Id": id, "secret": "s"})
    await drain(worker)
    assert seen == [{"type": "Refund", **carried}]


@pytest.mark.parametrize("names", ["x-request-id", ["Type"], [1]])
def test_headers_that_cannot_be_carried_are_refused(names):
    with pytest.raises(ConfigurationError, match="carry_headers"):
        Worker("memory://", carry_headers=names)


# Delays


@pytest.mark.parametrize(
    ("when", "seconds"),
    [
        (lambda: {"delay": timedelta(minutes=2)}, 120),
        (lambda: {"delay": -0.002}, 0),
        (lambda: {"delay": timedelta(milliseconds=-2)}, 0),
        (lambda: {"at": datetime.now(UTC) + timedelta(hours=1)}, 3600),
        (lambda: {"at": datetime(2001, 1, 1, tzinfo=UTC)}, 0),
    ],
)
async def test_a_delay_is_seconds_a_timedelta_or_a_time(loop, autojump_clock, when, seconds):
    worker, times = Worker("memory://", loop=loop), []

    @worker.handler
    async def cancel(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1), **when())

    @worker.handler
    async def pay(refund: Refund):
        times.append(anyio.current_time())

    await send(worker, orders(1))
    await drain(worker)
    assert times == [pytest.approx(seconds, abs=1)]


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ({"at": datetime(2040, 1, 1)}, "with a time zone"),
        ({"at": datetime(2040, 1, 1, tzinfo=UTC), "delay": 5}, "not both"),
        ({"delay": "5"}, "seconds or a timedelta"),
        ({"delay": float("nan")}, "seconds or a timedelta"),
        ({"delay": timedelta.max}, "100 years"),
    ],
)
async def test_a_time_that_is_unclear_is_refused(when, words):
    worker = Worker("memory://")
    with pytest.raises(ConfigurationError, match=words):
        await send(worker, orders(1), **when)
    assert await left(worker) == {}


def test_retry_after_takes_the_same_delays():
    assert [RetryAfter(each).seconds for each in (timedelta(hours=1), -1)] == [3600, 0]
