"""Looking into a queue, and emptying it."""

import time

import pytest
import trio

from nexus_trio import Failure, Outgoing, TransportStatistics
from tests.support.brokers import Note, assert_counts, needs, notes, numbers, take

ODD = "it's 100% \\ \x1b[31m é"


def other(number, key=None):
    return Outgoing(b'{"number": %d}' % number, {"type": ODD}, key)


async def fill(transport):
    """Note 0 is parked, 1 waits for its retry, 2 is in flight, and 3 is behind it."""
    await transport.send_many(notes(4), key=lambda note: "abcc"[note.number])
    parked, retried, held = await take(transport, 3)
    await transport.reject([Failure(parked, "no")])
    retried.attempts, retried.delay = 2, 300
    await transport.defer([retried])
    await transport.publish([other(4), Outgoing(b"\xff", {}), other(5, b"\xff")])
    await transport.send(Note(6), delay=600)
    await transport.publish([other(7)], delay=100)
    return held


async def test_peek_lists_each_state_and_changes_nothing(broker, transport):
    needs(broker, "can_be_inspected")
    await fill(transport)
    async with broker.open() as operator:
        found = await operator.peek()
        assert await operator.peek(limit=2) == found[:2]
        assert [each.body for each in await operator.peek(type=ODD)] == [
            other(n).body for n in (4, 5, 7)
        ]
        assert len(await operator.peek(state="delayed", type="Note")) == 2
    assert [(each.state, each.type, each.attempts) for each in found] == [
        ("ready", "Note", 0), ("ready", ODD, 0), ("ready", None, 0), ("ready", ODD, 0),
        ("in-flight", "Note", 0),
        ("delayed", ODD, 0), ("delayed", "Note", 2), ("delayed", "Note", 0),
    ]  # fmt: skip
    now = time.time()
    assert [each.due and round(each.due - now, -2) for each in found] == [None] * 5 + [
        100,
        300,
        600,
    ]
    assert all(0 <= now - each.sent_at < 60 and len(each.message_id) == 32 for each in found)
    assert (found[2].body, found[3].key) == (b"\xff", b"\xff")
    await assert_counts(transport, ready=4, delayed=3, in_flight=1, failed=1)
    assert not any(each.attempts or each.suspect for each in await take(transport, 3))


async def test_the_counts_by_type_add_up(broker, transport):
    needs(broker, "can_be_inspected")
    assert await transport.statistics_by_type() == {}
    await fill(transport)
    assert await transport.statistics_by_type() == {
        "Note": TransportStatistics(1, 2, 1, 1),
        ODD: TransportStatistics(2, 1, 0, 0),
        None: TransportStatistics(1, 0, 0, 0),
    }


async def test_the_oldest_age_is_that_of_the_oldest_ready_message(broker, transport):
    needs(broker, "can_be_inspected")
    await transport.send(Note(9), delay=600)
    assert await transport.oldest_age() == 0
    await transport.send(Note(0))
    await trio.sleep(0.3)
    await transport.send(Note(1))
    began = trio.current_time()
    with_both = await transport.oldest_age()
    await take(transport, 1)
    assert 0.29 <= with_both < 60
    assert await transport.oldest_age() < with_both - 0.29 + trio.current_time() - began


async def test_a_message_that_is_handed_back_keeps_its_age(broker, transport):
    needs(broker, "can_be_inspected")
    await transport.send(Note(0))
    held = await take(transport, 1)
    await trio.sleep(0.1)
    await transport.release(held)
    assert await transport.oldest_age() >= 0.09


@pytest.mark.parametrize(
    ("type", "count", "ready", "delayed"), [(None, 7, 0, 0), ("Note", 3, 3, 1), (ODD, 3, 2, 2)]
)
async def test_a_purge_leaves_what_is_in_flight_or_parked(
    broker, transport, type, count, ready, delayed
):
    needs(broker, "purges_by_type")
    held = await fill(transport)
    async with broker.open() as operator:
        assert await operator.purge(type) == count
    await assert_counts(transport, ready=ready, delayed=delayed, in_flight=1, failed=1)
    assert not await transport.ack([held])


async def test_a_key_goes_on_in_order_after_a_purge(broker, transport):
    needs(broker, "purges_by_type")
    for number in range(3):
        await transport.publish([other(number, b"a")])
        await transport.send(Note(number), key="a")
    [head] = await take(transport, 1)
    head.delay = 600
    await transport.defer([head])
    assert await transport.purge(ODD) == 3
    await transport.send(Note(3), key="a")
    found = []
    for _ in range(4):
        found += (batch := await take(transport, 1))
        await transport.ack(batch)
    assert numbers(found) == [0, 1, 2, 3]
    await assert_counts(transport)
