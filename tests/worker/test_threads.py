import functools
import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
import pytest
import trio

from nexus_trio import ConfigurationError, HandlerContext, RetryPolicy, Worker
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send, started

ONCE = RetryPolicy(max_retries=0)


async def test_def_handlers_run_side_by_side_beyond_trios_thread_limit(loop, autojump_clock):
    worker, everyone = Worker("memory://", loop=loop, retry=ONCE), threading.Barrier(50, timeout=60)

    @worker.handler(concurrency=50)
    def ship(order: Order):
        everyone.wait()

    await send(worker, orders(50))
    await drain(worker)
    assert await left(worker) == {}


async def test_a_def_handler_sends_sees_contextvars_and_holds_the_clock(loop, autojump_clock):
    worker, tenant, seen = Worker("memory://", loop=loop, retry=ONCE), ContextVar("tenant"), []

    @worker.handler(timeout=1)
    def ship(order: Order, ctx: HandlerContext):
        time.sleep(0.02)
        ctx.send(Refund(order.id, tenant.get()))
        raise OSError("after the send")

    @worker.handler
    def refund(batch: list[Refund]):
        seen.extend(batch)

    tenant.set("acme")
    await send(worker, orders(1))
    assert await drain(worker) == "the queue is empty"
    assert seen == [Refund(0, "acme")]
    assert [each.error for each in await parked(worker)] == ["OSError: after the send"]
    assert autojump_clock.autojump_threshold == 0


async def test_an_overdue_thread_keeps_its_slot_and_recycles_the_worker(loop, autojump_clock):
    worker, entered, release, seen = (
        Worker("memory://", loop=loop),
        trio.Event(),
        threading.Event(),
        [],
    )

    @worker.handler(timeout=5)
    def ship(order: Order):
        seen.append(order.id)
        trio.from_thread.run_sync(entered.set)
        release.wait(60)

    await send(worker, orders(3))
    async with started(worker) as handle:
        await entered.wait()
        autojump_clock.jump(5)
        reason = await handle.wait_stopping()
        release.set()
    assert "ship is over its timeout of 5 s" in reason
    assert (seen, await left(worker)) == ([0], {"ready": 2})


async def test_a_def_decorator_around_an_async_function_is_awaited_and_cancelled(
    loop, autojump_clock
):
    worker, done = Worker("memory://", loop=loop, retry=ONCE), []

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)

        return wrapper

    @worker.handler(timeout=5)
    @logged
    async def ship(order: Order):
        await anyio.sleep(1 if order.id else 100)
        done.append(order.id)

    await send(worker, orders(2))
    assert await drain(worker) == "the queue is empty"
    assert (done, await left(worker)) == ([1], {"failed": 1})


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_sync_lifespan_has_one_thread_for_both_ends(loop, autojump_clock, cancelled):
    threads, states = [], []

    @contextmanager
    def lifespan():
        threads.append(threading.current_thread())
        try:
            yield "pool"
        finally:
            threads.append(threading.current_thread())

    worker = Worker("memory://", loop=loop, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        states.append(ctx.state)

    await send(worker, orders(1))
    with trio.move_on_after(10):
        await worker.run(until_empty=not cancelled)
    assert states == ["pool"]
    assert threads[0] is threads[1] is not threading.current_thread()
    assert not threads[0].is_alive()


@contextmanager
def unreachable():
    raise OSError("no database")
    yield


def undecorated():
    yield


@pytest.mark.parametrize(
    ("lifespan", "error"), [(unreachable, OSError), (undecorated, ConfigurationError)]
)
async def test_a_lifespan_that_cannot_begin_takes_no_message(loop, autojump_clock, lifespan, error):
    worker = Worker("memory://", loop=loop, lifespan=lifespan)

    @worker.handler
    async def ship(order: Order): ...

    await send(worker, orders(1))
    with pytest.raises(error):
        await drain(worker)
    assert await left(worker) == {"ready": 1}


@pytest.mark.parametrize("how", ["async", "def", "timeout"])
async def test_a_traceback_begins_at_the_handler(loop, how):
    worker = Worker("memory://", loop=loop, retry=ONCE)

    def in_thread(order: Order):
        raise OSError

    async def in_task(order: Order):
        await anyio.sleep(60 if how == "timeout" else 0)
        raise OSError

    handler = in_thread if how == "def" else in_task
    worker.handler(timeout=0.5 if how == "timeout" else 60)(handler)
    await send(worker, orders(1))
    await drain(worker)
    [failed] = await parked(worker)
    frames = [line for line in failed.traceback.splitlines() if line.startswith("  File")]
    assert frames[0].endswith(f"in {handler.__name__}")
