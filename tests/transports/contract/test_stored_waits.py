"""What a transport stores for a message that waits. `test_waiting.py` puts workers on top."""

import time

import pytest
import trio

from nexus_trio import Abilities, Envelope, Failure, Outgoing
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    Note,
    assert_counts,
    assert_nothing_comes,
    first_batch,
    needs,
    notes,
    numbers,
    take,
)

HOUR = 3600


def typed(number, name, key=None):
    return Outgoing(b'{"number": %d}' % number, {"type": name} if name else {}, key)


def raw_numbers(deliveries):
    return [int(delivery.body[11:-1]) for delivery in deliveries]


async def take_skipping(transport, count, skip):
    taken = []
    with trio.fail_after(PATIENCE):
        while len(taken) < count:
            if batch := await transport.get(count - len(taken), PLENTY, skip):
                taken += batch
            else:
                await transport.wait(0.01, skip)
    return taken


async def take_when_due(transport):
    """A deferred message may come early with the rest of its delay, and is then deferred again."""
    while True:
        [delivery] = await take(transport, 1)
        if delivery.delay < 1:
            await trio.sleep(delivery.delay)
            return delivery
        assert not await transport.defer([delivery])


async def test_a_transport_says_what_its_broker_can_do(clock, broker, transport):
    assert transport.abilities == Abilities(
        stores_waits=True,
        defers=broker.defers,
        keeps_order=broker.orders_keys_across_workers and broker.shares_work,
        skips_types=broker.skips_types,
        shares_work=broker.shares_work,
        max_fetch=broker.max_fetch,
    )
    assert transport.blocked_by() is None


# Ids, times and sizes


async def test_a_message_keeps_its_id_and_its_time_wherever_it_goes(clock, broker, transport):
    before = time.time()
    await transport.send_many(notes(2), key=lambda note: note.number)
    first, other = await take(transport, 2)
    await transport.ack([other])
    assert None is not first.message_id != other.message_id
    assert before - 1 <= first.sent_at <= time.time() + 1

    copies = []
    await transport.release([first])
    copies += await take(transport, 1)
    if broker.defers:
        copies[-1].delay = 0.05
        await transport.defer(copies[-1:])
        copies.append(await take_when_due(transport))
    await transport.reject([Failure(copies[-1], "no")])
    copies += await transport.list_failed()
    await transport.requeue_failed(None)
    copies += await take(transport, 1)
    for copy in copies:
        assert (copy.message_id, copy.sent_at) == (first.message_id, first.sent_at)


@pytest.mark.parametrize("delay", [0, 0.05])
async def test_a_given_id_and_time_are_kept(clock, broker, transport, delay):
    if delay:
        needs(broker, "has_delays")
    sent_at = int(time.time()) - 60
    await transport.publish([Outgoing(b"1", {}, None, "order '7' é", sent_at)], delay=delay)
    envelope = Envelope(None, (await take(transport, 1))[0])
    assert (envelope.message_id, envelope.sent_at) == ("order '7' é", sent_at)


async def test_headers_and_keys_count_as_bytes(clock, transport):
    padding = {"padding": "x" * 10_000}
    await transport.send_many(
        notes(10), headers=padding, key=lambda note: f"{note.number}" * 10_000
    )
    batch = await first_batch(transport, 10, 50_000)
    assert len(batch) <= 3
    assert all(20_000 <= delivery.size < 25_000 for delivery in batch)


# Waits and crashes


async def test_a_released_message_comes_at_once_with_its_wait_and_crashes(clock, broker):
    async with broker.open() as first:
        await first.send_many(notes(2))
        waits, plain = sorted(await take(first, 2), key=lambda d: numbers([d]))
        waits.attempts, waits.delay, plain.crashes = 2, HOUR, 3
        assert not await first.release([waits, plain])
    async with broker.open() as second:
        waits, plain = sorted(await take(second, 2), key=lambda d: numbers([d]))
    assert HOUR - PATIENCE < waits.delay <= HOUR + 2
    assert (waits.attempts, waits.crashes, plain.delay, plain.crashes) == (2, 0, 0, 3)


async def test_a_dead_holders_message_has_its_recorded_wait_and_crashes(clock, broker):
    async with broker.open() as doomed:
        await doomed.send(Note(1), key="a")
        [delivery] = await take(doomed, 1)
        delivery.delay, delivery.crashes = HOUR, 2
        await doomed.record_attempts({delivery: 1})
        await broker.die(doomed)
    async with broker.open() as heir:
        [again] = await take(heir, 1)
    assert (again.attempts, again.crashes, again.suspect) == (1, 2, True)
    assert HOUR - 3 * PATIENCE < again.delay <= HOUR + 2


async def test_a_later_record_replaces_an_earlier_one(clock, transport):
    await transport.send(Note(1))
    [delivery] = await take(transport, 1)
    delivery.delay, delivery.crashes = HOUR, 2
    await transport.record_attempts({delivery: 1})
    delivery.delay = delivery.crashes = 0
    await transport.release([delivery])
    [again] = await take(transport, 1)
    assert (again.attempts, again.crashes, again.delay) == (0, 0, 0)


async def test_a_requeued_message_has_no_wait_and_no_crashes(clock, transport):
    await transport.send(Note(1))
    [delivery] = await take(transport, 1)
    delivery.delay, delivery.crashes = HOUR, 4
    await transport.record_attempts({delivery: 1})
    await transport.reject([Failure(delivery, "no")])
    await transport.requeue_failed(None)
    [again] = await take(transport, 1)
    assert (again.attempts, again.crashes, again.delay, again.suspect) == (0, 0, 0, False)


async def test_a_deferred_message_counts_as_delayed_for_everyone(clock, broker):
    needs(broker, "defers")
    async with broker.open() as first:
        await first.send_many(notes(3))
        taken = await take(first, 3)
        for delivery in taken:
            delivery.delay = HOUR
        assert not await first.defer(taken)
        await broker.die(first)
    async with broker.open() as second:
        await assert_nothing_comes(second)
        await assert_counts(second, delayed=3)
        await second.send(Note(9))
        assert numbers(await take(second, 1)) == [9]


async def test_a_deferred_message_returns_when_due_with_its_attempts(clock, broker, transport):
    needs(broker, "defers")
    await transport.send(Note(1), headers={"own": "header"})
    [delivery] = await take(transport, 1)
    delivery.attempts, delivery.delay, began = 2, 1.6, trio.current_time()
    await transport.defer([delivery])
    again = await take_when_due(transport)
    assert trio.current_time() - began >= 1.59
    assert (again.attempts, again.suspect, again.headers["own"]) == (2, False, "header")
    await transport.ack([again])
    await assert_counts(transport)


async def test_a_late_deferral_is_dropped(clock, broker, transport):
    needs(broker, "defers")
    await transport.send(Note(1))
    [stale] = await take(transport, 1)
    await broker.lose_leases(transport)
    async with broker.open() as other:
        [current] = await take(other, 1)
        stale.delay = HOUR
        assert list(await transport.defer([stale])) == [stale]
        assert not await other.ack([current])
    await assert_counts(transport)


# Keys


async def test_a_deferred_message_holds_its_key_and_no_other(clock, broker, transport):
    needs(broker, "defers", "orders_keys_across_workers")
    await transport.send_many(notes(3), key="a")
    first, *behind = await take(transport, 3)
    await transport.send(Note(7), key="b")  # ahead of the retry, however slowly the rest goes
    first.delay, began = 1, trio.current_time()
    await transport.defer([first])
    await transport.release(behind)
    await transport.send(Note(3), key="a")
    async with broker.open() as other:
        assert numbers(await take(other, 1)) == [7]
        head = await take(other, 1)
        assert trio.current_time() - began >= 0.99
        await other.ack(head)
        assert numbers(head + await take(other, 3)) == [0, 1, 2, 3]


async def test_no_more_of_a_key_comes_while_any_of_it_is_held(clock, broker, transport):
    needs(broker, "orders_keys_across_workers", "shares_work")
    await transport.send_many(notes(4), key="a")
    first, second = await first_batch(transport, 2, PLENTY)
    await assert_nothing_comes(transport)
    await transport.ack([first])
    await assert_nothing_comes(transport)
    await transport.release([second])
    assert numbers(await take(transport, 3)) == [1, 2, 3]


async def test_a_backlog_on_one_key_does_not_hide_the_others(clock, broker, transport):
    needs(broker, "orders_keys_across_workers", "shares_work")
    await transport.send_many(notes(12_000), key="busy")
    await transport.send(Note(-1), key="other")
    await transport.send(Note(-2))
    assert numbers(await take(transport, 1)) == [0]
    assert sorted(numbers(await take(transport, 2))) == [-2, -1]
    await assert_counts(transport, ready=11_999, in_flight=3)


# Types


async def test_skipped_types_stay_in_order_for_later_and_for_others(clock, broker, transport):
    needs(broker, "skips_types")
    await transport.publish([typed(n, "Slow") for n in range(5000)])
    await transport.publish([typed(-1, "Fast"), typed(-2, None), typed(5000, "Slow")])
    assert raw_numbers(await take_skipping(transport, 2, {"Slow"})) == [-1, -2]
    assert not await transport.get(10, PLENTY, {"Slow"})
    await assert_counts(transport, ready=5001, in_flight=2)
    async with broker.open() as other:
        assert raw_numbers(await take_skipping(other, 5001, {"Fast"})) == list(range(5001))


@pytest.mark.parametrize("header", [None, "Event"])
async def test_a_message_is_skipped_by_the_type_it_was_handed_back_with(
    clock, broker, transport, header
):
    needs(broker, "skips_types")
    odd = "App\\Slow ' \" é"
    await transport.publish([typed(1, header), typed(2, header)])
    [delivery] = await take(transport, 1)
    delivery.type_name = odd
    await transport.release([delivery])
    assert raw_numbers(await take_skipping(transport, 1, {odd})) == [2]
    assert not await transport.get(10, PLENTY, {odd})
    [again] = await take(transport, 1)
    assert (raw_numbers([again]), again.headers.get("type")) == ([1], header)


async def test_a_skipped_message_still_holds_its_key(clock, broker, transport):
    needs(broker, "skips_types")
    await transport.publish([typed(1, "Slow", b"a"), typed(2, "Fast", b"a"), typed(3, "Fast")])
    assert raw_numbers(await take_skipping(transport, 1, {"Slow"})) == [3]
    assert not await transport.get(10, PLENTY, {"Slow"})
    assert raw_numbers(await take(transport, 2)) == [1, 2]


async def test_skipped_messages_do_not_end_a_wait(clock, broker, transport):
    needs(broker, "skips_types")
    await transport.publish([typed(1, "Slow")])
    rounds = 0
    with trio.move_on_after(0.5):
        while not await transport.get(10, PLENTY, {"Slow"}):
            await transport.wait(0.1, {"Slow"})
            rounds += 1
    assert rounds < 20
    assert raw_numbers(await take(transport, 1)) == [1]


async def test_a_retry_that_falls_due_comes_after_what_was_ready(clock, broker, transport):
    needs(broker, "defers")
    keyed = broker.orders_keys_across_workers
    await transport.send_many(notes(2), key=lambda note: "k" if keyed and note.number else None)
    retries = await take(transport, 2)
    await transport.send_many([Note(2), Note(3)])
    for retry in retries:
        retry.delay = 0.1
    await transport.defer(retries)
    with trio.fail_after(PATIENCE):
        while (await transport.statistics()).delayed:
            await trio.sleep(0.05)
    assert numbers([(await take(transport, 1))[0] for _ in range(4)])[:2] == [2, 3]
