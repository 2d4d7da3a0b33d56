import random

import anyio
import pytest

from nexus_trio import (
    HandlerContext,
    RetryAfter,
    RetryPolicy,
    UnrecoverableError,
    Worker,
)
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send, started

STEADY = RetryPolicy(jitter=0)


def customer(message):
    return message.customer


@pytest.mark.parametrize("by", ["broker", "handler"])
async def test_a_key_waits_for_its_retry_and_other_keys_do_not(loop, autojump_clock, by):
    worker, done = Worker("memory://", loop=loop, retry=STEADY), []

    @worker.handler(concurrency=4, key=customer if by == "handler" else None)
    async def ship(order: Order, ctx: HandlerContext):
        if (order.id, ctx.attempt) == (1, 1):
            raise OSError
        done.append((order.id, anyio.current_time()))

    messages = [Order(1, "a"), Order(2, "a"), Order(3, "b")]
    await send(worker, messages, key=customer if by == "broker" else None)
    await drain(worker)
    assert done == [(3, 0), (1, 1), (2, 1)]


async def test_a_slow_key_delays_only_itself(loop, autojump_clock):
    worker, done = Worker("memory://", loop=loop), {}

    @worker.handler(concurrency=2, key=customer)
    async def ship(order: Order):
        await anyio.sleep(100 if order.customer == "slow" else 1)
        done[order.id] = anyio.current_time()

    await send(worker, [Order(id, "slow" if id < 5 else str(id)) for id in range(50)])
    await drain(worker)
    assert [done[id] for id in range(5)] == [100, 200, 300, 400, 500]
    assert max(done[id] for id in range(5, 50)) == 45


async def test_a_key_holds_across_handlers_and_endpoints(autojump_clock):
    worker, done = Worker({"orders": "memory://", "refunds": "memory://"}), []

    @worker.handler(concurrency=4, key=customer)
    async def ship(order: Order):
        await anyio.sleep(5)
        done.append(order)

    @worker.handler(concurrency=4, key=customer)
    async def refund(refund: Refund):
        done.append(refund)

    async with started(worker) as handle:
        await handle.send(Order(1, "a"), to="orders")
        await anyio.sleep(1)
        await handle.send(Refund(2, "a"), to="refunds")
        await handle.send(Refund(3, "b"), to="refunds")
        await anyio.sleep(10)
    assert [message.id for message in done] == [3, 1, 2]


async def test_a_key_function_that_raises_parks_only_that_message(loop, autojump_clock):
    worker, done = Worker("memory://", loop=loop), []

    @worker.handler(key=lambda order: 1 / order.id)
    async def ship(order: Order):
        done.append(order.id)

    await send(worker, orders(3))
    await drain(worker)
    assert done == [1, 2]
    assert ["ZeroDivisionError" in each.error for each in await parked(worker)] == [True]


@pytest.mark.parametrize("failing", [0, 0.2])
async def test_slow_handlers_keep_their_slots_busy_from_the_start(loop, autojump_clock, failing):
    worker, dice, busy, samples = Worker("memory://", loop=loop), random.Random(1), set(), []

    @worker.handler(concurrency=100)
    async def ship(order: Order):
        busy.add(order)
        await anyio.sleep(2)
        busy.remove(order)
        if dice.random() < failing:
            raise OSError

    await send(worker, orders(2000))
    async with started(worker):
        for _ in range(60):
            await anyio.sleep(0.33)
            samples.append(len(busy))
    assert 90 <= min(samples) <= max(samples) <= 100


async def test_a_handlers_own_retry_policy_replaces_the_workers(loop, autojump_clock):
    worker, calls = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=0)), []

    @worker.handler(retry=RetryPolicy(max_retries=2, delay=10, jitter=0))
    async def ship(order: Order):
        calls.append(anyio.current_time())
        raise OSError

    @worker.handler
    async def refund(refund: Refund):
        raise OSError

    await send(worker, [Order(1), Refund(2)])
    await drain(worker)
    assert calls == [0, 10, 30]
    assert [(m.type, m.attempts) for m in await parked(worker)] == [("Order", 3), ("Refund", 1)]


async def test_retry_after_uses_no_attempt_and_unrecoverable_parks_at_once(loop, autojump_clock):
    worker, calls = Worker("memory://", loop=loop), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        calls.append((anyio.current_time(), ctx.attempt))
        raise RetryAfter(7) if len(calls) < 6 else UnrecoverableError("no such customer")

    await send(worker, orders(1))
    await drain(worker)
    assert calls == [(7 * n, 1) for n in range(6)]
    assert [each.attempts for each in await parked(worker)] == [1]


@pytest.mark.parametrize("concurrency", [1, 10])
async def test_a_rate_limit_spaces_calls_and_saves_up_no_burst(loop, autojump_clock, concurrency):
    worker, calls = Worker("memory://", loop=loop), []

    @worker.handler(concurrency=concurrency, rate_limit=4, timeout=0.1)
    async def ship(order: Order):
        calls.append(anyio.current_time())

    await send(worker, orders(8))
    await send(worker, orders(3), delay=50)
    await drain(worker)
    assert calls == [n / 4 for n in range(8)] + [50, 50.25, 50.5]


async def test_a_shutdown_hands_back_what_waits_for_the_rate_limit(loop, autojump_clock):
    worker, calls = Worker("memory://", loop=loop), []

    @worker.handler(concurrency=5, rate_limit=0.1)
    async def ship(order: Order, ctx: HandlerContext):
        calls.append((order.id, ctx.attempt))

    await send(worker, orders(8))
    async with started(worker):
        await anyio.sleep(15)
    assert anyio.current_time() == 15
    assert await left(worker) == {"ready": 6}
    await drain(worker)
    assert sorted(calls) == [(id, 1) for id in range(8)]
