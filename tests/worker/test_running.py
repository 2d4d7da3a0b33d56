import logging
import signal
from contextlib import asynccontextmanager

import anyio
import attrs
import pytest
import trio

from nexus_trio import (
    ActorRestarted,
    ConfigurationError,
    LifecycleThresholds,
    MemoryLimitError,
    RetryPolicy,
    TransportStatistics,
    Worker,
)


@attrs.frozen
class Order:
    number: int


@attrs.frozen
class Refund:
    number: int


def make(seconds=0, **options):
    worker, seen = Worker("memory://", **options), []

    @worker.handler
    async def ship(order: Order):
        if seconds:
            await anyio.sleep(seconds)
        seen.append(order.number)

    return worker, seen


async def send(worker, *messages, **options):
    async with worker.connect() as transport:
        await transport.send_many(messages, **options)


async def counts(worker):
    async with worker.connect() as transport:
        return await transport.statistics()


async def test_until_empty_handles_everything_in_order(autojump_clock):
    worker, seen = make()
    await send(worker, *map(Order, range(3000)))
    assert await worker.run(until_empty=True) == "the queue is empty"
    assert seen == list(range(3000))
    assert await counts(worker) == TransportStatistics(0, 0, 0, 0)


async def test_until_empty_waits_for_a_delayed_message(autojump_clock):
    worker, seen = make()
    await send(worker, Order(1), delay=30)
    await worker.run(until_empty=True)
    assert seen == [1]
    assert 30 <= anyio.current_time() < 31


async def test_until_empty_waits_for_what_another_worker_holds(autojump_clock):
    worker, seen = make()
    async with worker.connect() as other:
        await other.send(Order(1))
        await other.get(1, 1000)  # and is never heard of again
        await worker.run(until_empty=True)
    assert seen == [1]


@pytest.mark.parametrize("limit", [1, 137, 2500])
async def test_the_message_limit_is_exact(autojump_clock, limit):
    worker, seen = make()
    await send(worker, *map(Order, range(3000)))
    reason = await worker.run(thresholds=LifecycleThresholds(message_limit=limit))
    assert reason == f"{limit} messages reached the limit of {limit}"
    assert seen == list(range(limit))
    assert await counts(worker) == TransportStatistics(3000 - limit, 0, 0, 0)


async def test_the_failure_limit_is_exact(loop, autojump_clock):
    worker, attempts = Worker("memory://", loop=loop), []

    @worker.handler
    async def ship(order: Order):
        attempts.append(order)
        raise ValueError

    await send(worker, *map(Order, range(500)))
    assert "failures" in await worker.run(thresholds=LifecycleThresholds(failure_limit=70))
    assert len(attempts) == 70
    left = await counts(worker)
    assert (left.ready, left.delayed) == (430, 70)


async def test_an_idle_hour_ends_at_its_exact_moment(autojump_clock):
    worker, _ = make()
    assert "uptime" in await worker.run(thresholds=LifecycleThresholds(time_limit=3600))
    assert anyio.current_time() == 3600


async def test_a_recycle_waits_for_the_running_handler(autojump_clock):
    worker, seen = make(seconds=300)
    await send(worker, Order(1), Order(2))
    await worker.run(thresholds=LifecycleThresholds(time_limit=1))
    assert (seen, anyio.current_time()) == ([1], 300)


async def test_a_shutdown_waits_ten_seconds_and_hands_back(autojump_clock):
    worker, seen = make(seconds=300)
    await send(worker, Order(1))
    async with trio.open_nursery() as nursery:
        handle = await nursery.start(worker.run)
        await anyio.sleep(1)
        assert handle.statistics().in_flight == 1
        assert "ship" in str(handle.tree())
        handle.shutdown()
    assert (seen, anyio.current_time()) == ([], 11)
    assert await counts(worker) == TransportStatistics(1, 0, 0, 0)


async def test_shutdown_timeout_bounds_a_recycle_too(autojump_clock):
    worker, seen = make(seconds=300)
    await send(worker, Order(1))
    await worker.run(thresholds=LifecycleThresholds(time_limit=1), shutdown_timeout=5)
    assert (seen, anyio.current_time()) == ([], 6)


async def test_cancelling_the_run_hands_back(autojump_clock):
    worker, _ = make(seconds=300)
    await send(worker, Order(1))
    with trio.move_on_after(1):
        await worker.run()
    assert await counts(worker) == TransportStatistics(1, 0, 0, 0)


async def test_a_handlers_error_fails_only_its_message(loop, autojump_clock):
    events, seen = [], []
    worker = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=1), events=events.append)

    @worker.handler
    async def ship(order: Order):
        seen.append(1 / order.number)

    await send(worker, Order(1), Order(0), Order(2))
    await worker.run(until_empty=True)
    assert seen == [1, 0.5]
    async with worker.connect() as transport:
        (parked,) = await transport.list_failed()
    assert (parked.attempts, parked.error) == (2, "ZeroDivisionError: division by zero")
    assert "in ship" in parked.traceback
    assert not any(isinstance(event, ActorRestarted) for event in events)


async def test_an_actor_keeps_state_and_gets_the_lifespans_value(autojump_clock):
    totals = []

    @asynccontextmanager
    async def lifespan():
        yield totals

    worker = Worker("memory://", lifespan=lifespan)

    @worker.actor(Order, Refund)
    async def ledger(ctx, state):
        total = 0
        async for message in ctx:
            total += message.number if isinstance(message, Order) else -message.number
        state.append(total)

    await send(worker, Order(10), Refund(3), Order(5))
    await worker.run(until_empty=True)
    assert totals == [12]


async def test_the_lifespan_surrounds_handling_and_is_outside_the_time_limit(autojump_clock):
    @asynccontextmanager
    async def lifespan():
        await anyio.sleep(40)
        seen.append("up")
        yield
        seen.append("down")

    worker, seen = make(lifespan=lifespan)
    await send(worker, Order(1))
    assert seen == []
    await worker.run(thresholds=LifecycleThresholds(time_limit=10))
    assert (seen, anyio.current_time()) == (["up", 1, "down"], 50)


async def not_a_manager():
    pass


async def undecorated():
    yield


@pytest.mark.parametrize("lifespan", [not_a_manager, undecorated, lambda app: None, 3])
async def test_a_wrong_lifespan_is_explained(lifespan):
    worker, _ = make(lifespan=lifespan)
    with pytest.raises(ConfigurationError, match="asynccontextmanager"):
        await worker.run()


async def test_a_memory_limit_below_the_size_at_start_is_refused():
    worker, seen = make()
    await send(worker, Order(1))
    with pytest.raises(MemoryLimitError, match="raise the limit"):
        await worker.run(thresholds=LifecycleThresholds(memory_limit_bytes=2**20))
    assert seen == []


async def test_running_touches_nothing_global(autojump_clock):
    def globals_now():
        loggers = [logging.getLogger(), logging.getLogger("nexus_trio")]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, [(logger.level, list(logger.handlers)) for logger in loggers]

    before, (worker, _) = globals_now(), make()
    async with trio.open_nursery() as nursery:
        handle = await nursery.start(worker.run)
        assert globals_now() == before
        handle.shutdown()


async def test_each_worker_has_its_own_memory_queue(autojump_clock):
    (first, _), (second, _) = make(), make()
    await send(first, Order(1))
    assert ((await counts(first)).ready, (await counts(second)).ready) == (1, 0)


def test_making_a_worker_opens_nothing(tmp_path):
    Worker(f"sqlite:///{tmp_path}/orders.db")
    assert list(tmp_path.iterdir()) == []
