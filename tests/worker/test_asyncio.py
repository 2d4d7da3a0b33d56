"""What is particular to `loop="asyncio"`. The other files run their handlers on both loops."""

import asyncio
import sys
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial

import anyio
import pytest
import sniffio
import trio

from nexus_trio import (
    ConfigurationError,
    HandlerContext,
    HealthState,
    RetryPolicy,
    Worker,
)
from nexus_trio._bridge import lockstep
from nexus_trio.worker import progress, timeouts
from nexus_trio.worker.handle import progress_of
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send, started, until

ONCE = RetryPolicy(max_retries=0)
tenant = ContextVar("tenant", default=None)


@pytest.fixture(autouse=True)
def no_sockets_to_wait_for(monkeypatch):
    monkeypatch.setattr(lockstep, "PATIENCE_SECONDS", 0.05)


def on_asyncio(**options):
    return Worker("memory://", loop="asyncio", **options)


async def test_the_programs_async_code_shares_one_loop_and_actors_stay_on_trio():
    seen = {}

    def look(place):
        seen[place] = (sniffio.current_async_library(), threading.current_thread())

    @asynccontextmanager
    async def around(*_):
        look(f"around {len(_)}")
        yield

    worker = on_asyncio(lifespan=around, middleware=[around])

    @worker.handler
    async def ship(order: Order):
        look("handler")

    @worker.actor(Refund)
    async def refund(ctx):
        async for _ in ctx:
            look("actor")

    await send(worker, [Order(1), Refund(2)])
    await drain(worker)
    assert seen.pop("actor") == ("trio", threading.current_thread())
    [(library, thread)] = {seen[place] for place in ("around 0", "around 2", "handler")}
    assert (library, thread.is_alive()) == ("asyncio", False)


def test_libraries_find_asyncio_even_under_anyio_run():
    worker, seen = on_asyncio(), []

    @worker.handler
    async def ship(order: Order):
        seen.append(sniffio.current_async_library())

    anyio.run(send, worker, orders(1), backend="trio")
    anyio.run(drain, worker, backend="trio")
    assert seen == ["asyncio"]


async def test_the_program_may_set_a_task_factory():
    def without_options(loop, coroutine):
        return asyncio.Task(coroutine, loop=loop)

    factory = getattr(asyncio, "eager_task_factory", without_options)  # from Python 3.12 on

    @asynccontextmanager
    async def lifespan():
        asyncio.get_running_loop().set_task_factory(factory)
        yield

    worker, done = on_asyncio(lifespan=lifespan), []

    @worker.handler
    async def ship(order: Order):
        done.extend(await asyncio.gather(asyncio.sleep(0, order.id)))

    await send(worker, orders(3))
    await drain(worker)
    assert done == [0, 1, 2]


# Cancellation


async def test_a_timeout_cancels_once_and_waits_for_the_clean_up(autojump_clock):
    worker, steps = on_asyncio(retry=ONCE), []

    @worker.handler(timeout=5)
    async def ship(order: Order, ctx: HandlerContext):
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(3)
            await ctx.send(Refund(1))
            steps.append(anyio.current_time())

    @worker.handler
    async def refund(refund: Refund):
        steps.append(refund)

    await send(worker, orders(1))
    await drain(worker)
    assert Counter(steps) == Counter([8, Refund(1)])
    assert "took more than 5 s" in (await parked(worker))[0].error


async def test_a_timeout_waits_for_the_calls_thread_so_a_key_keeps_its_order(real_clock):
    worker, steps = on_asyncio(retry=ONCE), []
    began, cancelled = threading.Event(), threading.Event()

    def work(order):
        if order.id == 0:
            began.set()
            cancelled.wait(60)
            time.sleep(0.2)  # the next call must not begin meanwhile
        steps.append(order.id)

    @worker.handler(timeout=10)
    async def ship(order: Order):
        try:
            await asyncio.to_thread(work, order)
        finally:
            cancelled.set()

    await send(worker, orders(2), key="ada")
    async with started(worker) as handle:
        await until(began.is_set)
        real_clock.jump(10)
        await until(lambda: handle.statistics().processed == 2)
    [failed] = await parked(worker)
    assert (steps, "in ship" in failed.traceback) == ([0, 1], True)


async def test_a_thread_that_does_not_end_shows_in_health_with_its_stack(monkeypatch, real_clock):
    monkeypatch.setattr(timeouts, "STUCK_SECONDS", 0.1)
    worker, began, release = on_asyncio(), threading.Event(), threading.Event()

    def work():
        began.set()
        release.wait(60)

    @worker.handler(timeout=10)
    async def ship(order: Order):
        await asyncio.to_thread(work)

    await send(worker, orders(1))
    async with started(worker) as handle:
        try:
            await until(began.is_set)
            real_clock.jump(10)
            await until(lambda: handle.health().state is HealthState.STALLED)
            assert progress_of(handle).describe_calls(None).splitlines()[1].endswith("in work")
        finally:
            release.set()


async def test_a_thread_that_a_handler_gave_up_on_holds_up_only_the_stop_and_is_logged(caplog):
    worker, release = on_asyncio(), threading.Event()

    @worker.handler
    async def ship(order: Order):
        began = asyncio.Event()
        begin = partial(asyncio.get_running_loop().call_soon_threadsafe, began.set)
        task = asyncio.create_task(asyncio.to_thread(lambda: (begin(), release.wait(60))))
        await began.wait()
        task.cancel()

    await send(worker, orders(1))
    async with started(worker) as handle:
        try:
            await until(lambda: handle.statistics().processed)
            handle.shutdown()
            await until(lambda: "Waiting for 1 thread(s)" in caplog.text)
        finally:
            release.set()


async def test_cancelling_the_run_cancels_calls_and_lets_the_lifespan_clean_up(autojump_clock):
    steps = []

    @asynccontextmanager
    async def lifespan():
        try:
            yield
        finally:
            await asyncio.sleep(1)
            steps.append("closed")

    worker = on_asyncio(lifespan=lifespan)

    @worker.handler
    async def ship(order: Order):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            steps.append("cancelled")
            raise

    await send(worker, orders(1))
    with trio.move_on_after(5) as scope:
        await worker.run()
    assert scope.cancelled_caught
    assert (steps, await left(worker)) == (["cancelled", "closed"], {"ready": 1})


async def test_a_blocked_loop_shows_in_health_and_only_its_call_is_blamed(monkeypatch, real_clock):
    monkeypatch.setattr(timeouts, "STUCK_SECONDS", 0.2)
    monkeypatch.setattr(progress, "BLOCKED_SECONDS", 0.05)
    monkeypatch.setattr(progress, "STALLED_SECONDS", 0.05)
    worker, began, release = on_asyncio(), [], threading.Event()
    entries = worker.endpoints["default"].options["broker"].entries

    @worker.handler(timeout=10)
    async def refund(refund: Refund):
        began.append(refund)
        await asyncio.sleep(60)

    @worker.handler(timeout=10)
    async def ship(order: Order):
        began.append(order)
        release.wait(60)

    async with started(worker) as handle:
        try:
            await handle.send(Refund(1))
            await until(lambda: began)
            await handle.send(Order(2))
            await until(lambda: len(began) == 2)
            real_clock.jump(10)
            await until(lambda: entries[2].attempts)
            health = handle.health()
            assert (health.state, entries[1].attempts) == (HealthState.STALLED, 0)
            assert "blocked by /user/ship slot 1" in health.reason
        finally:
            release.set()


async def test_an_exit_in_a_task_of_the_handler_fails_only_its_message():
    worker, done = on_asyncio(retry=ONCE), []

    async def leave():
        sys.exit(3)

    @worker.handler
    async def ship(order: Order):
        await asyncio.gather(asyncio.sleep(0) if order.id else leave())
        done.append(order.id)

    await send(worker, orders(2))
    await drain(worker)
    assert (done, [each.error for each in await parked(worker)]) == ([1], ["SystemExit: 3"])


# The lifespan, and tasks that are left behind


async def test_a_failing_task_of_the_lifespan_stops_the_worker(autojump_clock):
    async def listen():
        await asyncio.sleep(5)
        raise OSError("the feed is gone")

    @asynccontextmanager
    async def lifespan():
        async with asyncio.TaskGroup() as group:
            group.create_task(listen())
            yield

    worker = on_asyncio(lifespan=lifespan)

    @worker.handler
    async def ship(order: Order):
        await asyncio.sleep(60)

    await send(worker, orders(1))
    with pytest.raises(OSError, match="the feed is gone"):
        await worker.run()
    assert (trio.current_time(), await left(worker)) == (5, {"ready": 1})


async def test_tasks_left_behind_are_cancelled_and_logged(autojump_clock, caplog):
    ended, kept = [], []

    async def linger(name, seconds=3600):
        try:
            await asyncio.sleep(seconds)
            name += " finished"
        finally:
            ended.append(name)

    @asynccontextmanager
    async def lifespan():
        kept.append(asyncio.create_task(linger("the lifespan's")))
        async with asyncio.TaskGroup() as group:
            yield group
        ended.append("the lifespan")

    worker = on_asyncio(lifespan=lifespan)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        kept.append(asyncio.create_task(linger("the handler's")))
        ctx.state.create_task(linger("the group's", 2))

    await send(worker, orders(1))
    await drain(worker)
    assert ended == ["the handler's", "the group's finished", "the lifespan", "the lifespan's"]
    assert [("1 asyncio task" in each, "in linger" in each) for each in caplog.messages] == [
        (True, True)
    ] * 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_a_task_that_will_not_end_does_not_hold_up_the_stop(autojump_clock, caplog):
    worker, kept = on_asyncio(), []

    async def stay():
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)

    @worker.handler
    async def ship(order: Order):
        kept.append(asyncio.create_task(stay()))

    await send(worker, orders(1))
    await drain(worker)
    assert trio.current_time() < 5
    assert "did not end within 1 s" in caplog.text


async def test_a_timeout_in_async_middleware_reaches_a_def_handlers_attempt(autojump_clock):
    @asynccontextmanager
    async def slow(message, ctx):
        async with asyncio.timeout(5):
            yield

    @asynccontextmanager
    async def waiting(message, ctx):
        await asyncio.sleep(60)
        yield

    worker = on_asyncio(retry=ONCE, middleware=[slow, waiting])

    @worker.handler
    def ship(order: Order):
        pytest.fail("the middleware has given up by now")

    await send(worker, orders(1))
    await drain(worker)
    assert [each.error for each in await parked(worker)] == ["TimeoutError"]


async def test_a_thread_of_a_handler_can_send():
    worker, seen = on_asyncio(), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        seen.append(await asyncio.to_thread(ctx.send, Refund(1)))
        seen.append(await ctx.send(Refund(2)))

    @worker.handler
    async def refund(refund: Refund, ctx: HandlerContext):
        seen.append(ctx.envelope.message_id)

    await send(worker, orders(1))
    await drain(worker)
    assert list(Counter(seen).values()) == [2, 2]


# The wrong loop


async def wrapped():
    try:
        await asyncio.sleep(1)
    except RuntimeError as error:
        raise ConnectionError("could not connect") from error


@pytest.mark.parametrize(
    ("loop", "code", "cure"),
    [
        ("trio", lambda: asyncio.sleep(1), 'use Worker(..., loop="asyncio")'),
        ("trio", lambda: asyncio.sleep(0), 'use Worker(..., loop="asyncio")'),
        ("trio", wrapped, 'use Worker(..., loop="asyncio")'),
        ("asyncio", lambda: trio.sleep(1), 'leave out loop="asyncio"'),
    ],
)
async def test_code_for_the_other_loop_gets_an_error_that_names_the_cure(loop, code, cure):
    @asynccontextmanager
    async def lifespan():
        yield await code()

    worker = Worker("memory://", loop=loop, retry=ONCE)

    @worker.handler
    async def ship(order: Order):
        await code()

    await send(worker, orders(1))
    await drain(worker)
    [failed] = await parked(worker)
    assert cure in failed.error
    assert "in ship" in failed.traceback
    worker.lifespan = lifespan
    with pytest.raises(ConfigurationError) as raised:
        await drain(worker)
    assert cure in str(raised.value)


def test_connecting_or_running_outside_trio_names_the_cure():
    worker = on_asyncio()
    with pytest.raises(ConfigurationError, match=r"worker\.async_producer\(\)"):
        asyncio.run(send(worker, orders(1)))
    with pytest.raises(ConfigurationError, match=r"trio\.run\(worker\.run\)"):
        asyncio.run(worker.run())
    with pytest.raises(ConfigurationError, match='"trio" or "asyncio"'):
        Worker("memory://", loop="uvloop")
