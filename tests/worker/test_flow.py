"""Backlogs and surplus, where they meet handler keys, ranks and retries."""

import random
from collections import Counter, defaultdict

import pytest
import trio

from nexus_trio import (
    Endpoint,
    HandlerContext,
    HealthState,
    MemoryBroker,
    RetryAfter,
    RetryPolicy,
    Worker,
)
from nexus_trio.messenger.receiver.rules.lanes import Lanes
from nexus_trio.messenger.transport import Abilities
from nexus_trio.transports.memory import MemoryTransport
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, send, started


def own_key(message):
    return type(message), message.id


def add(worker, kind, seconds=0, **options):
    """Gives the list of the messages that the new handler has begun."""
    begun = []

    async def work(message):
        begun.append(message)
        await trio.sleep(seconds() if callable(seconds) else seconds)

    work.__annotations__["message"] = kind
    worker.handler(**options)(work)
    return begun


def workers_on_one_queue(count):
    broker = MemoryBroker()
    return [Worker(Endpoint("memory://", options={"broker": broker})) for _ in range(count)]


@pytest.fixture
def deliveries(monkeypatch):
    fetched, get = [], MemoryTransport.get

    async def spy(*arguments):
        fetched.extend(batch := await get(*arguments))
        return batch

    monkeypatch.setattr(MemoryTransport, "get", spy)
    return fetched


@pytest.mark.parametrize(("seconds", "concurrency"), [(1, 1), (5, 1), (3, 4)])
async def test_a_backlog_that_is_skipped_still_drains(autojump_clock, seconds, concurrency):
    for _ in range(10):  # an ack has to land during a fetch
        worker = Worker("memory://")
        add(worker, Order, seconds, concurrency=concurrency), add(worker, Refund)
        await send(worker, orders(40))
        async with started(worker):
            await trio.sleep(40 * seconds + 1)
            assert await left(worker) == {}


@pytest.mark.parametrize(("seconds", "concurrency"), [(1, 1), (10, 4)])
async def test_a_backlog_that_is_skipped_keeps_its_priority(autojump_clock, seconds, concurrency):
    for _ in range(10):
        worker = Worker({"high": "memory://", "low": "memory://"})
        begun = add(worker, Order, seconds, concurrency=concurrency)
        add(worker, Refund)
        for name in ("high", "low"):
            await send(worker, [Order(id, name) for id in range(40)], to=name)
        await drain(worker, names=["high", "low"])
        assert [order.customer for order in begun] == ["high"] * 40 + ["low"] * 40


async def test_a_worker_is_no_longer_blocked_once_the_backlog_is_gone(autojump_clock, monkeypatch):
    """The transport cannot skip types, and its wait ends only on news."""
    monkeypatch.setattr(MemoryTransport, "abilities", Abilities())
    worker = Worker("memory://")
    add(worker, Order, 10.1), add(worker, Refund)
    await send(worker, orders(3))
    async with started(worker) as handle:
        await trio.sleep(5)
        assert handle.health().state is HealthState.BLOCKED
        await trio.sleep(30)
        assert handle.health().state is HealthState.IDLE


# Handler keys, which the broker knows nothing of


async def test_a_long_retry_takes_no_message_with_a_handler_key_along(autojump_clock):
    worker = Worker("memory://", retry=RetryPolicy(delay=2))
    begun = add(worker, Refund, concurrency=10, key=lambda refund: refund.customer)

    @worker.handler(concurrency=10)
    async def ship(order: Order, ctx: HandlerContext):
        assert ctx.attempt > 1

    await send(worker, [Order(1), Refund(2, "ada")], key="order 1")
    await send(worker, [Refund(3, "ada")], key="order 2")
    await drain(worker)
    assert [refund.id for refund in begun] == [2, 3]


@pytest.mark.parametrize("seed", range(10))
async def test_handing_a_surplus_back_keeps_the_order_of_handler_keys(autojump_clock, seed):
    chance, worker = random.Random(seed), Worker("memory://")
    begun = add(
        worker, Order, lambda: 0.001 if trio.current_time() < 0.1 else 3,
        concurrency=2, key=lambda order: order.customer,
    )  # fmt: skip
    await send(worker, [Order(-id, str(id)) for id in range(190)])
    async with started(worker):
        await trio.sleep(0.1)
        slow = [Order(id, f"customer {chance.randrange(12)}") for id in range(60)]
        await send(worker, slow, key=lambda order: chance.randrange(20))
        await trio.sleep(300)
    by_key = defaultdict(list)
    for order in begun:
        by_key[order.customer].append(order.id)
    assert len(begun) == 250
    assert all(ids == sorted(ids) for ids in by_key.values())


@pytest.mark.parametrize(
    ("key", "read_ahead"),
    [(None, 10), (lambda order: order.id // 500, 2500)],
    ids=["plain", "keys"],
)
async def test_a_steady_slow_handler_fetches_nothing_twice(
    autojump_clock, deliveries, key, read_ahead
):
    worker = Worker("memory://")
    begun = add(worker, Order, 3, concurrency=4, key=key)
    await send(worker, orders(5000))
    async with started(worker):
        await trio.sleep(300)
        assert 390 < len(begun) <= len(deliveries) < len(begun) + read_ahead


async def test_a_keyed_backlog_leaves_another_keyed_handler_flowing_in_order(autojump_clock):
    worker = Worker("memory://")
    slow = add(worker, Order, rate_limit=2, key=lambda order: order.id)
    fast = add(worker, Refund, key=lambda refund: refund.id)
    await send(worker, orders(300))
    await send(worker, map(Refund, range(299, 1300)))
    async with started(worker):
        await trio.sleep(2)
        assert sorted(refund.id for refund in fast) == list(range(300, 1300))
        await trio.sleep(150)
        assert (len(slow), fast[-1].id) == (300, 299)


async def test_a_keyed_backlog_is_shared_though_another_keyed_handler_is_idle(autojump_clock):
    first, second = workers_on_one_queue(2)
    begun = [add(each, Order, 1, key=own_key) for each in (first, second)]
    for each in (first, second):
        add(each, list[Refund], key=own_key, batch_size=500)
    await send(first, orders(400))
    async with started(first):
        await trio.sleep(0.1)
        async with started(second):
            await trio.sleep(60)
    assert min(map(len, begun)) >= 55


@pytest.mark.parametrize("waits_for", ["their key", "a retry"])
async def test_keyed_handlers_leave_some_of_the_cap_to_the_others(autojump_clock, waits_for):
    worker = Worker("memory://")
    fast = add(worker, Refund)

    @worker.handler(concurrency=10, key=own_key if waits_for == "a retry" else lambda order: "one")
    async def ship(order: Order):
        if waits_for == "a retry":
            raise RetryAfter(600)
        await trio.sleep(1)

    await send(worker, orders(12_000))
    await send(worker, map(Refund, range(100)))
    async with started(worker) as handle:
        await trio.sleep(3)
        health = handle.health()
        assert (len(fast), health.state) == (100, HealthState.BLOCKED)
        assert "handlers with a key" in health.reason
        assert waits_for in health.reason


async def test_stopping_walks_each_lane_once(autojump_clock, monkeypatch):
    steps, from_back = Counter(), Lanes.from_back

    def counted(lanes, key):
        for job in from_back(lanes, key):
            steps[key] += 1
            yield job

    worker = Worker({"a": "memory://", "b": "memory://"})
    add(worker, Order, 1, concurrency=10, key=lambda order: "one")
    for name in "ab":
        await send(worker, orders(1000), to=name)
    async with started(worker):
        await trio.sleep(1.5)
        monkeypatch.setattr(Lanes, "from_back", counted)
    assert 2000 <= steps.total() <= 4000


# Surplus and retries


@pytest.mark.parametrize("keys", [30, 100])
async def test_messages_behind_their_key_are_surplus_too(autojump_clock, keys):
    workers = workers_on_one_queue(3)
    begun = [
        add(each, Order, lambda: 0.5 if trio.current_time() > 1 else 0.002, concurrency=10)
        for each in workers
    ]
    await send(workers[0], orders(20_000), key=lambda order: order.id % keys)
    async with started(workers[0]):
        await trio.sleep(1)
        async with started(workers[1]), started(workers[2]):
            await trio.sleep(5)
            assert (await left(workers[0]))["in_flight"] < 200
            assert min(map(len, begun)) >= 10


@pytest.mark.parametrize(("failing", "seconds", "wait"), [(400, 0.1, 30), (100, 0.1, 1), (2, 5, 1)])
@pytest.mark.parametrize("key", [None, own_key], ids=["in the broker", "in memory"])
async def test_retries_that_keep_the_handler_busy_let_new_messages_in(
    autojump_clock, key, failing, seconds, wait
):
    worker, handled = Worker("memory://"), []

    @worker.handler(key=key)
    async def ship(order: Order):
        await trio.sleep(seconds)
        if order.id < failing:
            raise RetryAfter(wait)
        handled.append(order.id)

    await send(worker, orders(failing + 10))
    async with started(worker):
        await trio.sleep(3 * (failing + 20) * seconds)
    assert len(handled) == 10


async def test_retries_that_are_due_and_have_no_slot_are_surplus_too(autojump_clock):
    first, second = workers_on_one_queue(2)
    begun = add(second, Order, 1)

    @first.handler
    async def ship(order: Order):
        await trio.sleep(0 if trio.current_time() < 1 else 10)
        raise RetryAfter(1.2)

    await send(first, orders(4))
    async with started(first):
        await trio.sleep(1)
        async with started(second):
            await trio.sleep(5)
            assert begun
