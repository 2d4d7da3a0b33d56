"""How much a receiver holds, and how much it may process."""

import attrs
import pytest
import trio

from nexus_trio import MapMessageRouter, RetryAfter, Route
from tests.messenger.rig import always, counts, open_queue, open_rig, taking
from tests.support.messages import Order, orders


@pytest.mark.parametrize(
    ("seconds", "concurrency", "least", "most"), [(10, 1, 1, 1), (10, 4, 4, 8), (0.02, 1, 20, 55)]
)
async def test_a_worker_holds_its_slots_and_a_second_of_work(
    autojump_clock, queue, seconds, concurrency, least, most
):
    await queue.send_many(orders(500))
    async with open_rig(queue, traced=False) as rig:
        rig.receive(rig.actor(taking(seconds), concurrency=concurrency))
        await trio.sleep(3.005)
        for _ in range(10):
            assert least <= rig.held <= most
            await trio.sleep(seconds * 3)


@pytest.mark.parametrize("most", [1000, 2000])
async def test_a_fast_worker_fetches_and_acks_by_the_batch(autojump_clock, queue, most):
    await queue.send_many(orders(10_000))
    async with open_rig(queue, traced=False) as rig:
        rig.broker.abilities = attrs.evolve(queue.abilities, max_fetch=most)
        rig.receive(rig.actor())
        await rig.idle()
    assert rig.handled == list(range(10_000))
    assert max(rig.broker.fetches) == most
    assert len(rig.broker.calls["ack"]) < 100


async def test_batches_come_full_and_the_last_does_not_wait_at_a_limit(autojump_clock, queue):
    sizes = []

    async def batches(ctx):
        async for batch in ctx.batches(10, 1000):
            sizes.append(len(batch))

    await queue.send_many(orders(50))
    async with open_rig(queue) as rig:
        rig.limit(message_limit=25)
        rig.receive(rig.system.spawn(batches))
        await rig.system.wait_stopped()
    assert (sizes, trio.current_time()) == ([10, 10, 5], 0)


@pytest.mark.parametrize(
    ("cap", "held"), [({}, 100), ({"max_in_flight": 7}, 7), ({"max_bytes_in_flight": 5000}, 5)]
)
@pytest.mark.parametrize("key", [None, lambda order: "same"], ids=["retry", "key"])
async def test_waiting_messages_count_only_against_the_caps(autojump_clock, queue, cap, held, key):
    await queue.send_many(Order(id, note="x" * 1000) for id in range(100))
    async with open_rig(queue, traced=False, basic=key is None) as rig:
        target = rig.actor(always(RetryAfter(1000)))
        rig.receive(MapMessageRouter(Route(Order, target, key=key)), **cap)
        await trio.sleep(5)
        assert rig.held == held


async def test_a_message_larger_than_the_byte_cap_still_goes_through(autojump_clock, queue):
    await queue.send_many(orders(3))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(), max_bytes_in_flight=1)
        await rig.idle()
    assert rig.handled == [0, 1, 2]


async def test_receivers_that_share_a_budget_stop_at_exactly_the_limit(autojump_clock, queue):
    async with open_queue() as other:
        for each in (queue, other):
            await each.send_many(orders(200))
        async with open_rig(queue, traced=False) as rig:
            rig.limit(message_limit=137)
            for source in (queue, other):
                rig.receive(rig.actor(taking(0.01), concurrency=8), source=source)
            await rig.system.wait_stopped()
        left = [(await each.statistics()).ready for each in (queue, other)]
    assert (len(rig.started), sum(left)) == (137, 400 - 137)
    assert max(left) < 200


async def test_nothing_starts_once_the_failure_limit_is_reached(autojump_clock, queue):
    await queue.send_many(orders(20))
    async with open_rig(queue) as rig:
        rig.limit(failure_limit=3)
        rig.receive(rig.actor(always(ValueError())))
        await rig.system.wait_stopped()
    assert (len(rig.started), await counts(queue)) == (3, {"ready": 17, "delayed": 3})
