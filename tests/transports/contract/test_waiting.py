"""What the table in `docs/transports.md` says of waiting, cell by cell, with real workers."""

import logging
from collections import Counter
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

from nexus_trio import (
    Endpoint,
    HandlerContext,
    HealthState,
    JsonSerializer,
    RetryAfter,
    RetryPolicy,
    TransportError,
    Worker,
)
from tests.support.brokers import PATIENCE, QuorumRabbit, assert_counts, needs
from tests.support.flaky import CALLS
from tests.support.messages import Order, Refund, orders
from tests.support.workers import send, until

OVER_THE_CAP = 10_500  # a receiver holds 10,000
UNDER_THE_CAPS = 300


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.WARNING, "nexus_trio")


class Life:
    """One run of a worker, which can be killed: after that, nothing of it reaches the broker."""

    def __init__(self, broker, *handlers, **options):
        self._broker = broker
        self.worker = worker_on(broker)
        for handler in handlers:
            self.worker.handler(**(options if handler is handlers[0] else {}))(handler)
        self._connect, self.worker.connect = self.worker.connect, self._watched
        self._scope = trio.CancelScope()
        self._killed = False

    @asynccontextmanager
    async def _watched(self, name=None):
        async with self._connect(name) as self._transport:
            try:
                yield self._transport
            finally:
                if self._killed:
                    with trio.CancelScope(shield=True):
                        await self._broker.die(self._transport)

    async def _run(self, task_status):
        with self._scope:
            await self.worker.run(shutdown_timeout=0, task_status=task_status)

    def kill(self):
        async def unreachable(*arguments):
            raise TransportError("the process is dead")

        for call in CALLS:
            setattr(self._transport, call, unreachable)
        self._killed = True
        self._scope.cancel()

    @asynccontextmanager
    async def running(self):
        async with trio.open_nursery() as nursery:
            self.handle = await nursery.start(self._run)
            yield self
            self.handle.shutdown()


def endpoint(broker):
    return Endpoint(broker.dsn, options=broker.options(), serializer=JsonSerializer(Order, Refund))


def worker_on(broker):
    return Worker(endpoint(broker))


def own_key(message):
    return f"{type(message).__name__} {message.id}"


def recorder(kind, into):
    async def record(message):
        into.append(message.id)

    record.__annotations__["message"] = kind
    return record


async def assert_blocked(life, caplog, *words):
    await until(lambda: life.handle.health().state is HealthState.BLOCKED)
    await until(lambda: "is blocked" in caplog.text)
    health = life.handle.health()
    assert (health.live, health.ready) == (True, True)
    assert all(word in health.reason for word in words), health.reason
    await trio.sleep(1.5)  # time for a second warning
    assert caplog.text.count("is blocked") == 1


# A retry or `RetryAfter` never runs early, whatever restarts.


@pytest.mark.parametrize("end", ["recycle", "crash"])
async def test_a_retry_keeps_its_time_and_its_attempts_across_restarts(clock, broker, end):
    """Two of the four messages have a key, and two ask for their wait with `RetryAfter`."""
    wait = 100 if broker.virtual_time else 6
    failed_at, retried = {}, {}

    async def work(order: Order, ctx: HandlerContext):
        if order.id not in failed_at:
            failed_at[order.id] = trio.current_time()
            raise RetryAfter(wait) if order.id % 2 else OSError("not yet")
        retried[order.id] = (trio.current_time() - failed_at[order.id] >= wait, ctx.attempt)

    def life():
        return Life(broker, work, retry=RetryPolicy(delay=wait, max_delay=wait, jitter=0))

    await send(worker_on(broker), orders(4), key=lambda order: (order.id // 2 and order.id) or None)
    async with life().running() as first:
        await until(lambda: len(failed_at) == 4)
        if end == "crash":
            # A wait is stored just after the failure, or in a new quorum queue once that is safe.
            if broker.defers and broker.orders_keys_across_workers:
                async with worker_on(broker).connect() as transport:
                    await assert_counts(transport, delayed=4)
            else:  # some of them stay in the worker, and no count shows that they are stored
                await trio.sleep(3 if isinstance(broker, QuorumRabbit) else 0.5)
            first.kill()
    for _ in range(2):
        async with life().running():
            await trio.sleep(0.3)
    async with life().running():
        await until(lambda: len(retried) == 4, wait + PATIENCE)
    assert retried == {0: (True, 2), 1: (True, 1), 2: (True, 2), 3: (True, 1)}


# Any number of waiting retries leave the rest flowing.


@pytest.mark.parametrize(
    ("count", "size", "key"),
    [
        (UNDER_THE_CAPS, 0, None),
        (UNDER_THE_CAPS, 0, own_key),
        (OVER_THE_CAP, 0, None),
        (OVER_THE_CAP, 0, own_key),
        (140, 2**19, None),
    ],
    ids=["a few", "a few with keys", "many", "many with keys", "large"],
)
async def test_waiting_retries_leave_the_rest_flowing(clock, broker, caplog, count, size, key):
    tries, handled = Counter(), []

    async def work(order: Order):
        tries[order.id] += 1
        if order.customer is None:
            raise RetryAfter(600)
        handled.append(order.id)

    worker = worker_on(broker)
    await send(worker, [Order(id, note="x" * size) for id in range(count)], key=key)
    await send(worker, [Order(count + id, "healthy") for id in range(20)])
    in_broker = broker.defers and (key is None or broker.orders_keys_across_workers)
    async with Life(broker, work).running() as life:
        if in_broker or count == UNDER_THE_CAPS:
            await until(lambda: len(handled) == 20)
            assert "is blocked" not in caplog.text
        else:
            await assert_blocked(life, caplog, "waiting for a retry")
        if in_broker:
            async with worker.connect() as transport:
                await assert_counts(transport, delayed=count)
    assert set(tries.values()) == {1}


# A backlog on one key leaves other keys flowing.


@pytest.mark.parametrize("count", [UNDER_THE_CAPS, OVER_THE_CAP])
async def test_a_backlog_on_one_key_leaves_other_keys_flowing(clock, broker, caplog, count):
    busy, handled = [], []

    async def work(order: Order):
        (handled if order.customer else busy).append(order.id)
        await trio.sleep(0 if order.customer else 1)

    await send(worker_on(broker), orders(count), key="busy")
    await send(worker_on(broker), [Order(id, "other") for id in range(100)], key=own_key)
    async with Life(broker, work, concurrency=10).running() as life:
        if count == UNDER_THE_CAPS or (broker.orders_keys_across_workers and broker.shares_work):
            await until(lambda: len(handled) == 100, 20)
        else:
            await assert_blocked(life, caplog, broker.first_cap, "waiting behind their key")
    assert busy == list(range(len(busy)))


# A backlog for one handler leaves other handlers flowing.


@pytest.mark.parametrize("count", [UNDER_THE_CAPS, OVER_THE_CAP])
async def test_a_backlog_for_one_handler_leaves_others_flowing(clock, broker, caplog, count):
    slow, fast = [], []
    await send(worker_on(broker), orders(count))
    await send(worker_on(broker), map(Refund, range(1000)))
    life = Life(broker, recorder(Order, slow), recorder(Refund, fast), rate_limit=2)
    async with life.running():
        if broker.skips_types or (not broker.shares_work and count == UNDER_THE_CAPS):
            await until(lambda: len(fast) == 1000, 15)
            await until(lambda: len(slow) >= 4, 15)
            assert slow == sorted(slow)
        elif broker.shares_work:
            await assert_blocked(life, caplog, "Order", "an endpoint of its own")
        else:
            await assert_blocked(life, caplog, broker.first_cap, "waiting for the handler of Order")


async def test_a_backlog_on_one_endpoint_leaves_another_flowing(clock, kind, broker, request):
    if kind.skips_types:
        pytest.skip("one endpoint is enough")
    slow, fast, other = [], [], kind(broker.server)
    worker = Worker({"orders": endpoint(broker), "refunds": endpoint(other)})
    worker.handler(rate_limit=2)(recorder(Order, slow))
    worker.handler(recorder(Refund, fast))
    await send(worker, orders(OVER_THE_CAP), to="orders")
    await send(worker, map(Refund, range(1000)), to="refunds")
    async with trio.open_nursery() as nursery:
        handle = await nursery.start(worker.run)
        await until(lambda: slow and len(fast) == 1000, 20)
        handle.shutdown()


# Key order holds across workers and crashes.


async def test_key_order_holds_across_workers_retries_and_crashes(clock, broker):
    """Where it is not promised across workers, it holds within the run of one."""
    first_runs, failed = {}, set()

    async def work(order: Order):
        await trio.sleep(order.id % 3 / 200)
        if order.id % 97 == 5 and order.id not in failed:
            failed.add(order.id)
            raise RetryAfter(2)  # long enough to wait in the broker
        first_runs.setdefault(order.id)

    def life():
        return Life(broker, work, concurrency=4)

    await send(worker_on(broker), orders(300), key=lambda order: order.id % 7)
    async with trio.open_nursery() as nursery:
        if broker.orders_keys_across_workers:
            async with life().running() as first:
                await until(lambda: first.handle.statistics().processed >= 20)
                if broker.shares_work:
                    nursery.start_soon(life().worker.run)
                    await until(lambda: len(first_runs) >= 80)
                first.kill()
        nursery.start_soon(life().worker.run)
        await until(lambda: len(first_runs) == 300)
        nursery.cancel_scope.cancel()
    for key in range(7):
        assert [id for id in first_runs if id % 7 == key] == list(range(key, 300, 7))


# A worker that turns slow hands its surplus back within 5 s.


@attrs.define
class Pace:
    seconds: float = 0
    calls: int = 0

    def handler(self):
        async def work(order: Order):
            self.calls += 1
            if self.seconds:
                await trio.sleep(self.seconds)

        return work


@pytest.mark.parametrize("key", [None, own_key], ids=["no keys", "keys"])
async def test_a_worker_that_turns_slow_hands_its_surplus_back(clock, broker, key):
    needs(broker, "shares_work", *(["orders_keys_across_workers"] if key else []))
    first, second = Pace(), Pace()
    async with Life(broker, first.handler()).running():
        await send(worker_on(broker), orders(5000))
        await until(lambda: first.calls == 5000)
        first.seconds = 0.5
        await send(worker_on(broker), orders(500), key=key)
        await until(lambda: first.calls > 5000)
        turned_slow = trio.current_time()
        async with Life(broker, second.handler()).running():
            await until(lambda: second.calls >= 470)
            assert trio.current_time() - turned_slow < 5


async def test_the_slots_of_an_idle_handler_do_not_fetch_for_a_slow_one(clock, broker):
    needs(broker, "shares_work")
    first, second = Pace(0.5), Pace()

    async def idle(refunds: list[Refund]):
        pytest.fail("no refund was sent")

    await send(worker_on(broker), orders(400))
    async with Life(broker, idle, first.handler(), batch_size=500).running():
        await until(lambda: first.calls)
        async with Life(broker, idle, second.handler(), batch_size=500).running():
            await until(lambda: second.calls >= 370, 10)
