import anyio
import pytest

from nexus_trio import (
    HandlerContext,
    LifecycleThresholds,
    RetryAfter,
    RetryPolicy,
    UnrecoverableError,
    Worker,
)
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send, started


def make(seconds=0, **options):
    worker, batches = Worker("memory://"), []

    @worker.handler(**options)
    async def save(batch: list[Order]):
        batches.append((anyio.current_time(), [order.id for order in batch]))
        await anyio.sleep(seconds)

    return worker, batches


def sizes(batches):
    return [len(ids) for _, ids in batches]


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("key", [None, "broker", "handler"])
async def test_batches_come_full_and_until_empty_flushes_the_last(autojump_clock, key, concurrency):
    worker, batches = make(
        1, batch_wait=500, concurrency=concurrency, key=(lambda _: 1) if key == "handler" else None
    )
    await send(worker, orders(250), key="one" if key == "broker" else None)
    await drain(worker)
    assert sizes(batches) == [100, 100, 50]
    assert [id for _, ids in sorted(batches) for id in ids] == list(range(250))
    assert anyio.current_time() < 4


async def test_a_batch_waits_batch_wait_after_its_first_message(autojump_clock):
    worker, batches = make(batch_size=10, batch_wait=5, key=lambda _: 1)
    async with started(worker) as handle:
        for id in range(4):
            await anyio.sleep(2)
            await handle.send(Order(id))
        await anyio.sleep(20)
    assert batches == [(7, [0, 1, 2]), (13, [3])]


async def test_what_arrives_during_a_slow_batch_makes_one_batch(autojump_clock):
    worker, batches = make(10)
    for id in range(6):
        await send(worker, [Order(id)], delay=id)
    await drain(worker)
    assert batches == [(0, [0]), (10, [1, 2, 3, 4, 5])]


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_a_shutdown_flushes_the_batch(autojump_clock, concurrency):
    worker, batches = make(batch_wait=500, concurrency=concurrency)
    await send(worker, orders(3))
    async with started(worker):
        await anyio.sleep(1)
    assert batches == [(1, [0, 1, 2])]
    assert (anyio.current_time(), await left(worker)) == (1, {})


@pytest.mark.parametrize("key", [None, "one"])
@pytest.mark.parametrize("limit", [1, 100, 137])
async def test_the_message_limit_is_exact_and_flushes(autojump_clock, limit, key):
    worker, batches = make(batch_wait=500, concurrency=2)
    await send(worker, orders(300), key=key)
    await worker.run(thresholds=LifecycleThresholds(message_limit=limit))
    assert (sum(sizes(batches)), anyio.current_time()) == (limit, 0)
    assert await left(worker) == {"ready": 300 - limit}


@pytest.mark.parametrize("key", [None, "one"])
@pytest.mark.parametrize("bad", [0, 37, 99])
@pytest.mark.parametrize(("error", "attempts"), [(OSError, 4), (UnrecoverableError, 1)])
async def test_one_bad_message_in_a_hundred_parks_one(
    loop, autojump_clock, key, bad, error, attempts
):
    worker, saved, calls = Worker("memory://", loop=loop), [], []

    @worker.handler
    async def save(batch: list[Order], ctx: HandlerContext):
        calls.append(len(batch))
        if Order(bad) in batch:
            raise error
        saved.extend((each.message.id, each.delivery.attempts) for each in ctx.envelopes)

    await send(worker, orders(100), key=key)
    async with started(worker) as handle:
        await anyio.sleep(60)
    assert (saved if key else sorted(saved)) == [(id, 0) for id in range(100) if id != bad]
    assert [(m.id, m.attempts) for m in await parked(worker)] == [(str(bad + 1), attempts)]
    assert handle.statistics().failed_attempts == attempts
    assert calls[0] == 100
    assert len(calls) < 25


async def test_retry_after_keeps_the_batch_whole(loop, autojump_clock):
    worker, calls = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=0)), []

    @worker.handler(batch_size=10)
    async def save(batch: list[Order]):
        calls.append((anyio.current_time(), batch))
        if len(calls) == 1:
            raise RetryAfter(30)

    await send(worker, orders(10), key="one")
    await drain(worker)
    assert calls == [(0, orders(10)), (30, orders(10))]


async def test_a_message_that_hangs_its_batch_is_found_within_one_more_timeout(
    loop, autojump_clock
):
    """The search begins again with each life of the worker, so a long one might never end."""
    worker, saved = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=0)), []

    @worker.handler(timeout=60)
    async def save(batch: list[Order]):
        if Order(37) in batch:
            await anyio.sleep_forever()
        saved.extend(batch)

    await send(worker, orders(100))
    await drain(worker)
    [failed] = await parked(worker)
    assert (failed.id, failed.error) == ("38", "HandlerTimeoutError: it took more than 60 s")
    assert len(saved) == 99
    assert anyio.current_time() < 121


async def test_a_batch_does_not_reach_past_another_handlers_message(autojump_clock):
    worker, batches = make()

    @worker.handler
    async def refund(refund: Refund):
        batches.append((anyio.current_time(), refund))

    await send(worker, [Order(0), Order(1), Refund(2), Order(3)], key="one")
    await drain(worker)
    assert [each for _, each in batches] == [[0, 1], Refund(2), [3]]


async def test_a_busy_batch_handler_has_nothing_but_messages_in_its_mailbox(autojump_clock):
    worker, _ = make(seconds=10)
    await send(worker, orders(1))
    async with started(worker, until_empty=True) as handle:
        await anyio.sleep(5)
        [actor] = [each for each in handle.tree() if each.path == "/user/save"]
        assert (actor.mailbox_depth, actor.in_hand) == (0, 1)
