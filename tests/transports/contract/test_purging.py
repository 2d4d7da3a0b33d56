"""A purge that takes many steps, or meets leases, other queues and senders."""

import pytest
import trio

from nexus_trio import Outgoing, TransportStatistics
from tests.support.brokers import Note, Postgresql, Sqlite, assert_counts, notes, numbers, take


@pytest.fixture(params=[Sqlite, Postgresql], ids=lambda kind: kind.__name__.lower())
def kind(request):
    return request.param


def junk(key=None):
    return Outgoing(b"12345", {"type": "Junk"}, key)


async def test_a_purge_leaves_other_queues_and_types_alone(broker, transport):
    async with broker.open(queue="other") as neighbour:
        for _ in range(3):
            await transport.publish([junk(b"%d" % (n % 7)) for n in range(700)])
            await neighbour.publish([junk(b"1")] * 50)
            await transport.send_many(notes(7), key=lambda note: str(note.number))
        await neighbour.publish([junk()], delay=600)
        await transport.publish([junk()] * 600, delay=600)
        await transport.release(await take(transport, 100))
        assert await transport.purge("Junk") == 2700
        assert await neighbour.statistics_by_type() == {"Junk": TransportStatistics(150, 1, 0, 0)}
    for _ in range(21):
        await transport.ack(await take(transport, 1))
    await assert_counts(transport)


async def test_a_message_whose_lease_ran_out_is_ready(broker, transport):
    await transport.publish([junk(b"a")])
    held = await take(transport, 1)
    await transport.send(Note(1), key="a")
    assert not await transport.get(10, 2**20)  # it finds the second one behind the first
    assert await transport.purge("Junk") == 0
    await broker.lose_leases(transport)
    assert [(m.type, m.state) for m in await transport.peek()] == [
        ("Junk", "ready"),
        ("Note", "ready"),
    ]
    assert (await transport.statistics_by_type())["Junk"] == TransportStatistics(1, 0, 0, 0)
    assert await transport.purge("Junk") == 1
    assert numbers(await take(transport, 1)) == [1]
    assert await transport.ack(held) == held


async def test_a_message_that_fell_due_is_as_old_as_its_due_time(transport):
    began = trio.current_time()
    await transport.publish([junk()], delay=0.2)
    await assert_counts(transport, ready=1)
    assert 0 < await transport.oldest_age() < trio.current_time() - began - 0.19
    assert [(m.state, m.due) for m in await transport.peek()] == [("ready", None)]
    assert await transport.statistics_by_type() == {"Junk": TransportStatistics(1, 0, 0, 0)}


async def test_a_peek_ends_when_it_has_enough_bytes(transport, monkeypatch):
    monkeypatch.setattr("nexus_trio.messenger.transport.PEEK_BYTES", 12)
    await transport.publish([junk()] * 5)
    assert len(await transport.peek(limit=10**30)) == 3


async def test_a_purge_beside_a_sender_and_a_worker_keeps_each_key_in_order(broker, transport):
    sent, handled, taken_junk, purged = 0, [], 0, trio.Event()

    async def send(sender):
        nonlocal sent
        while not purged.is_set():
            await sender.send(Note(sent), key=str(sent % 5))
            sent += 1

    async def work(worker):
        nonlocal taken_junk
        batch = await worker.get(20, 2**20)
        mine = [each for each in batch if each.headers["type"] == "Note"]
        handled.extend(numbers(mine))
        taken_junk += len(batch) - len(mine)
        assert not await worker.ack(batch)

    async def keep_working(worker):
        while not purged.is_set():
            await work(worker)

    await transport.publish([junk(b"%d" % (n % 5)) for n in range(5000)])
    async with broker.open() as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, other)
            nursery.start_soon(keep_working, other)
            count = await transport.purge("Junk")
            purged.set()
        with trio.fail_after(30):
            while len(handled) < sent:
                await work(other)
    assert count + taken_junk == 5000
    for key in range(5):
        assert [n for n in handled if n % 5 == key] == list(range(key, sent, 5))
    await assert_counts(transport)
