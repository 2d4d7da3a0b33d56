"""What a pause does to the messages that a worker already holds."""

import pytest
import trio

from nexus_trio import HandlerContext, RetryPolicy, Worker
from tests.support.messages import Order, Refund, orders
from tests.support.workers import left, send, started


@pytest.mark.parametrize("type", [None, "Order"])
@pytest.mark.parametrize("options", [{}, {"rate_limit": 1}, {"batch_size": 500, "batch_wait": 60}])
async def test_nothing_starts_during_a_pause_and_nothing_is_lost(autojump_clock, type, options):
    worker, starts, done = Worker("memory://", retry=RetryPolicy(jitter=0)), [], []

    async def ship(given, ctx: HandlerContext):
        starts.append(trio.current_time())
        await trio.sleep(0.3)
        batch = given if isinstance(given, list) else [given]
        assert ctx.attempt > 1 or all(order.id % 3 for order in batch)
        done.extend(batch)

    ship.__annotations__["given"] = list[Order] if "batch_size" in options else Order
    worker.handler(concurrency=4, **options)(ship)
    await send(worker, orders(100))
    async with started(worker) as handle:
        await trio.sleep(2.05)
        await handle.transports["default"].pause(type)
        await trio.sleep(600)
        assert [each for each in starts if each > 2.05] == []
        assert (await left(worker), handle.health().reason) == (
            {"ready": 100 - len(done)},
            f"default: {type or 'everything'}",
        )
        await handle.transports["default"].resume()
        await trio.sleep(600)
    assert sorted(order.id for order in done) == list(range(100))


@pytest.mark.parametrize("by", ["broker", "handler"])
async def test_no_message_overtakes_a_paused_one_of_its_key(autojump_clock, by):
    worker, done = Worker("memory://"), []
    key = (lambda message: message.customer) if by == "handler" else None

    @worker.handler(key=key)
    async def ship(order: Order):
        done.append(order.id)

    @worker.handler(key=key)
    async def refund(refund: Refund):
        done.append(refund.id)

    await send(worker, [Order(1, "a"), Refund(2, "a")], key=None if key else "a")
    async with worker.connect() as transport:
        await transport.pause("Order")
        async with started(worker):
            await trio.sleep(60)
            assert done == []
            await transport.resume("Order")
            await trio.sleep(1)
    assert done == [1, 2]


async def test_a_paused_endpoint_does_not_hold_up_those_of_a_lower_priority(autojump_clock):
    worker, done = Worker({"high": "memory://", "low": "memory://"}), []

    @worker.handler
    async def ship(order: Order):
        done.append(order.id)

    await send(worker, [Order(1)], "high")
    await send(worker, [Order(2)], "low")
    async with worker.connect("high") as high:
        await high.pause()
    async with started(worker, names=["high", "low"]):
        await trio.sleep(0.5)
    assert done == [2]


async def test_a_long_prune_runs_to_its_end_and_delays_no_pause(autojump_clock):
    worker, expired = Worker("memory://"), list(range(1000))
    worker.handler(do_nothing)

    async def prune():
        await trio.sleep(0.05)
        return bool(expired and expired.pop())

    async with worker.connect() as transport:
        transport.state.prune = prune
        async with started(worker) as handle:
            await transport.pause()
            await trio.sleep(0.1)
            await transport.resume()
            await trio.sleep(0.1)
            assert handle.health().state == "idle"
            await trio.sleep(70)
    assert expired == []


async def do_nothing(order: Order):
    pass
