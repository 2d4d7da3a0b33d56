import math

import pytest
import trio
import trio.testing

from nexus_trio import ActorFailed, HandlerContext, LifecycleThresholds, RetryPolicy, Worker
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send, started

ONCE = RetryPolicy(max_retries=0)


async def ask_the_bank():
    await trio.sleep_forever()


@pytest.mark.parametrize("in_nursery", [False, True])
async def test_a_timeout_fails_one_call_and_shows_where_it_waited(autojump_clock, in_nursery):
    worker, done = Worker("memory://", retry=ONCE), []

    @worker.handler(timeout=5, concurrency=2)
    async def ship(order: Order):
        if order.id == 0 and in_nursery:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask_the_bank)
        await (trio.sleep(4) if order.id else ask_the_bank())
        done.append(trio.current_time())

    await send(worker, orders(4))
    await drain(worker)
    [failed] = await parked(worker)
    assert failed.error == "HandlerTimeoutError: it took more than 5 s"
    assert "in ask_the_bank" in failed.traceback
    assert done == [4, 8, 9]


async def test_a_call_that_ends_just_in_time_is_acked_and_spares_the_next(autojump_clock):
    worker, done = Worker("memory://", retry=ONCE), []

    @worker.handler(timeout=5)
    async def ship(order: Order):
        with trio.CancelScope(shield=order.id % 2 == 0):
            await trio.sleep(1 if order.id % 2 else 5)
        done.append(order.id)

    await send(worker, orders(20))
    await drain(worker)
    assert (done, await left(worker)) == (list(range(20)), {})


async def fail_when_cancelled():
    async def clean_up_badly():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("could not close")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(clean_up_badly)
        await trio.sleep_forever()


async def test_a_task_that_raises_as_it_times_out_fails_only_its_message(autojump_clock):
    events, done = [], []
    worker = Worker("memory://", retry=ONCE, events=events.append)

    @worker.handler(timeout=5, concurrency=2)
    async def ship(order: Order):
        await (trio.sleep(4) if order.id else fail_when_cancelled())
        done.append(order.id)

    await send(worker, orders(4))
    await drain(worker)
    assert done == [1, 2, 3]
    assert [each.error for each in await parked(worker)] == ["OSError: could not close"]
    assert not any(isinstance(event, ActorFailed) for event in events)


async def test_a_task_that_raises_at_the_shutdown_deadline_fails_only_its_message(autojump_clock):
    worker = Worker("memory://", retry=ONCE)

    @worker.handler(concurrency=3)
    async def ship(order: Order):
        await (trio.sleep_forever() if order.id else fail_when_cancelled())

    await send(worker, orders(3))
    async with started(worker):
        await trio.sleep(1)
    assert await left(worker) == {"ready": 2, "failed": 1}


async def test_calls_share_one_cancel_scope(autojump_clock):
    worker, scopes = Worker("memory://"), set()

    @worker.handler(timeout=5)
    async def ship(order: Order):
        scopes.add(trio.lowlevel.current_task()._cancel_status)
        await trio.sleep(1)

    await send(worker, orders(50))
    await drain(worker)
    assert len(scopes) == 1


async def test_an_idle_worker_has_no_timer_and_still_times_out_later(autojump_clock):
    worker = Worker("memory://", retry=ONCE)

    @worker.handler(timeout=5)
    async def ship(order: Order):
        await trio.sleep(order.id)

    async with started(worker) as handle:
        await handle.send(Order(1))
        await trio.sleep(100)
        await trio.testing.wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
        await handle.send(Order(6))
        await trio.sleep(5.5)
        assert await left(worker) == {"failed": 1}


@pytest.mark.parametrize(("seconds", "attempts"), [(250, [1]), (math.inf, [1, 2])])
async def test_a_recycle_waits_up_to_the_timeout(autojump_clock, seconds, attempts):
    worker, seen = Worker("memory://"), []

    @worker.handler(timeout=300)
    async def ship(order: Order, ctx: HandlerContext):
        seen.append(ctx.attempt)
        await trio.sleep(seconds if ctx.attempt == 1 else 0)

    await send(worker, orders(1))
    await worker.run(thresholds=LifecycleThresholds(time_limit=0.01))
    assert trio.current_time() == min(seconds, 300)
    await drain(worker)
    assert seen == attempts
