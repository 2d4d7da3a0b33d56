import math

import anyio
import pytest
import trio
import trio.testing

from nexus_trio import ActorFailed, HandlerContext, LifecycleThresholds, RetryPolicy, Worker
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send, sleep_through_cancellation, started

ONCE = RetryPolicy(max_retries=0)


async def ask_the_bank():
    await anyio.sleep_forever()


@pytest.mark.parametrize(
    ("loop", "in_nursery"), [("trio", True), ("trio", False), ("asyncio", False)]
)
async def test_a_timeout_fails_one_call_and_shows_where_it_waited(loop, autojump_clock, in_nursery):
    worker, done = Worker("memory://", loop=loop, retry=ONCE), []

    @worker.handler(timeout=5, concurrency=2)
    async def ship(order: Order):
        if order.id == 0 and in_nursery:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask_the_bank)
        await (anyio.sleep(4) if order.id else ask_the_bank())
        done.append(anyio.current_time())

    await send(worker, orders(4))
    await drain(worker)
    [failed] = await parked(worker)
    assert failed.error == "HandlerTimeoutError: it took more than 5 s"
    assert "in ask_the_bank" in failed.traceback
    assert done == [4, 8, 9]


async def test_a_call_that_ends_just_in_time_is_acked_and_spares_the_next(loop, autojump_clock):
    worker, done = Worker("memory://", loop=loop, retry=ONCE), []

    @worker.handler(timeout=5)
    async def ship(order: Order):
        await (anyio.sleep(1) if order.id % 2 else sleep_through_cancellation(5))
        done.append(order.id)

    await send(worker, orders(20))
    await drain(worker)
    assert (done, await left(worker)) == (list(range(20)), {})


async def fail_when_cancelled():
    async def clean_up_badly():
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError("could not close")

    async with anyio.create_task_group() as nursery:
        nursery.start_soon(clean_up_badly)
        await anyio.sleep_forever()


async def test_a_task_that_raises_as_it_times_out_fails_only_its_message(loop, autojump_clock):
    events, done = [], []
    worker = Worker("memory://", loop=loop, retry=ONCE, events=events.append)

    @worker.handler(timeout=5, concurrency=2)
    async def ship(order: Order):
        await (anyio.sleep(4) if order.id else fail_when_cancelled())
        done.append(order.id)

    await send(worker, orders(4))
    await drain(worker)
    assert done == [1, 2, 3]
    assert [each.error for each in await parked(worker)] == ["OSError: could not close"]
    assert not any(isinstance(event, ActorFailed) for event in events)


async def test_a_task_that_raises_at_the_shutdown_deadline_fails_only_its_message(
    loop, autojump_clock
):
    worker = Worker("memory://", loop=loop, retry=ONCE)

    @worker.handler(concurrency=3)
    async def ship(order: Order):
        await (anyio.sleep_forever() if order.id else fail_when_cancelled())

    await send(worker, orders(3))
    async with started(worker):
        await anyio.sleep(1)
    assert await left(worker) == {"ready": 2, "failed": 1}


async def test_calls_share_one_cancel_scope(autojump_clock):
    worker, scopes = Worker("memory://"), set()

    @worker.handler(timeout=5)
    async def ship(order: Order):
        scopes.add(trio.lowlevel.current_task()._cancel_status)
        await anyio.sleep(1)

    await send(worker, orders(50))
    await drain(worker)
    assert len(scopes) == 1


async def test_an_idle_worker_has_no_timer_and_still_times_out_later(loop, autojump_clock):
    worker = Worker("memory://", loop=loop, retry=ONCE)

    @worker.handler(timeout=5)
    async def ship(order: Order):
        await anyio.sleep(order.id)

    async with started(worker) as handle:
        await handle.send(Order(1))
        await anyio.sleep(100)
        await trio.testing.wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
        await handle.send(Order(6))
        await anyio.sleep(5.5)
        assert await left(worker) == {"failed": 1}


@pytest.mark.parametrize(("seconds", "attempts"), [(250, [1]), (math.inf, [1, 2])])
async def test_a_recycle_waits_up_to_the_timeout(loop, autojump_clock, seconds, attempts):
    worker, seen = Worker("memory://", loop=loop), []

    @worker.handler(timeout=300)
    async def ship(order: Order, ctx: HandlerContext):
        seen.append(ctx.attempt)
        await anyio.sleep(seconds if ctx.attempt == 1 else 0)

    await send(worker, orders(1))
    await worker.run(thresholds=LifecycleThresholds(time_limit=0.01))
    assert anyio.current_time() == min(seconds, 300)
    await drain(worker)
    assert seen == attempts
