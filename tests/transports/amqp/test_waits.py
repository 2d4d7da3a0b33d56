"""Retries that wait in the broker, and what copies store."""

import re
import time
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from pamqp.commands import Basic

from nexus_trio import MessageError, Outgoing, TransportError, open_transport
from nexus_trio.transports.amqp import holding, messages, quorum
from nexus_trio.transports.amqp.publisher import Publisher
from nexus_trio.transports.amqp.retry_queues import RetryQueues
from tests.support.brokers import (
    PATIENCE,
    SERIALIZER,
    Note,
    assert_counts,
    assert_nothing_comes,
    notes,
    numbers,
    take,
)

DAY = 86_400
QUORUM = {"arguments": {"x-queue-type": "quorum"}}


async def defer(transport, deliveries, delay):
    for delivery in deliveries:
        delivery.delay = delay
    assert not await transport.defer(deliveries)


def set_clock(monkeypatch, offset):
    clock = SimpleNamespace(time=lambda: time.time() + offset, monotonic=time.monotonic)
    monkeypatch.setattr(messages, "time", clock)


@given(st.floats(0, 48 * DAY))
def test_a_route_is_as_long_as_its_wait_and_under_a_second_longer(delay):
    exchange, key = RetryQueues("q").address(delay)
    *steps, last = key.split(".")
    assert (exchange, last) == (f"q.held.retry.{key.split('.')[0]}", "last")
    assert delay <= 0.25 + sum(int(step[:-1]) for step in steps) < delay + 1


async def test_a_short_wait_passes_many_long_ones_in_a_few_queues(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(1501))
        *long, short = await take(transport, 1501)
        for number, delivery in enumerate(long):
            delivery.delay = DAY + number * 7.3
        headers, short.delay, began = dict(short.headers), 3.1, time.monotonic()
        assert not await transport.defer([*long, short])
        [again] = await take(transport, 1)
        assert time.monotonic() - began >= 3.1
        assert (numbers([again]), again.delay, again.headers) == ([1500], 0, headers)
    async with broker.open() as other:
        await assert_counts(other, ready=1, delayed=1500)
    queues = broker.server.control("list_queues", "name").split()
    assert sum(name.startswith(f"{broker.queue}.held.") for name in queues) == 18


@pytest.mark.parametrize("options", [{}, QUORUM], ids=["default", "quorum"])
async def test_a_retry_returns_again_and_again_to_its_own_queue_alone(broker, options):
    ours, theirs = f"{broker.queue}a", f"{broker.queue}b"
    queues = {ours: options, theirs: {}}
    async with broker.open(queues=queues, only_queues=[ours]) as transport:
        await transport.send(Note(1))
        for _ in range(3):
            await defer(transport, await take(transport, 1), 0.1)
        await transport.ack(await take(transport, 1))
        await assert_counts(transport)
    async with broker.open(queues=queues, only_queues=[theirs]) as transport:
        await assert_counts(transport, ready=1)


@pytest.mark.parametrize("offset", [-DAY, DAY])
async def test_a_deferred_wait_does_not_depend_on_the_workers_clocks(broker, monkeypatch, offset):
    async with broker.open() as transport:
        await transport.send(Note(1))
        taken, began = await take(transport, 1), time.monotonic()
        set_clock(monkeypatch, offset)
        await defer(transport, taken, 1.2)
        set_clock(monkeypatch, 0)
        [again] = await take(transport, 1)
    assert time.monotonic() - began >= 1.2
    assert again.delay == 0


async def test_a_fast_clock_does_not_lengthen_a_released_wait(broker, monkeypatch):
    async with broker.open() as transport:
        await transport.send(Note(1))
        [delivery] = await take(transport, 1)
        delivery.delay = 60
        set_clock(monkeypatch, DAY)
        await transport.release([delivery])
        set_clock(monkeypatch, 0)
        assert 50 < (await take(transport, 1))[0].delay <= 60


async def test_without_one_of_its_queues_a_retry_comes_with_the_rest(broker, other_client):
    async with broker.open() as transport:
        await transport.send_many(notes(2))
        first, second = await take(transport, 2)
        await defer(transport, [first], 64.2)
        other_client("queue_delete", f"{broker.queue}.held.retry.32s")
        await defer(transport, [second], 32.2)
        [early] = await take(transport, 1)
    assert numbers([early]) == [1]
    assert 20 < early.delay < 32


async def test_a_foreign_history_and_priority_survive_a_wait(broker, other_client):
    death = {"queue": broker.queue, "reason": "expired", "count": 1, "exchange": ""}
    properties = Basic.Properties(headers={"x-death": [death]}, priority=9, expiration="900000")
    async with broker.open() as transport:
        await transport.prepare()
        other_client("basic_publish", b"{}", routing_key=broker.queue, properties=properties)
        await defer(transport, await take(transport, 1), 0.1)
        await take(transport, 1)
    copy = other_client("basic_get", broker.queue, no_ack=True).header.properties
    assert (copy.headers["x-death"], copy.priority, copy.expiration) == ([death], 9, None)


async def test_a_full_queue_loses_neither_a_wait_nor_a_count(broker):
    full = {"arguments": {"x-max-length": 1, "x-overflow": "reject-publish"}}
    async with broker.open(queues={broker.queue: full}) as transport:
        await transport.send(Note(0))
        [delivery] = await take(transport, 1)
        await transport.send(Note(1))
        delivery.attempts, delivery.delay = 2, DAY
        assert not await transport.release([delivery])
        again = max(await take(transport, 2), key=lambda d: d.attempts)
    assert (numbers([again]), again.attempts, again.suspect) == ([0], 2, False)
    assert again.delay > DAY - 60


async def test_a_crash_of_the_broker_loses_no_wait_in_queues_that_were_just_made(broker):
    # A classic queue that crashes may undo its last acks, which would hide a loss.
    queues = {broker.queue: QUORUM}
    async with broker.open(queues=queues) as transport:
        await transport.send_many(notes(40))
        taken = await take(transport, 40)
        await trio.sleep(quorum.SAVE_SECONDS)  # for the work queue
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transport.record_attempts, dict.fromkeys(taken[:20], 1))
            nursery.start_soon(defer, transport, taken[20:], 3)
        broker.server.kill()
    broker.server.start()
    async with broker.open(queues=queues) as heir:
        seen = set()
        while len(seen) < 40:
            seen.update(numbers(await take(heir, 1)))
    assert seen == set(range(40))


async def test_only_a_new_queue_is_waited_for(broker, other_client, monkeypatch):
    monkeypatch.setattr(quorum, "SAVE_SECONDS", 0)

    async def store(transport):
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        await defer(transport, [delivery], 60)

    async with broker.open() as first:
        await first.send_many(notes(4))
        await store(first)
    monkeypatch.setattr(quorum, "SAVE_SECONDS", DAY)
    async with broker.open() as second:
        with trio.fail_after(PATIENCE):
            await store(second)
    other_client("queue_delete", f"{broker.queue}.held.retry.2s")
    async with broker.open() as third:
        waiting, other = await take(third, 2)
        with trio.move_on_after(0.5) as scope:
            await defer(third, [waiting], 60)
        assert scope.cancelled_caught
        with trio.fail_after(PATIENCE):
            assert not await third.release([other])
    async with broker.open() as heir:
        assert sorted(round(d.delay / 60) for d in await take(heir, 2)) == [0, 1]


async def test_a_queue_with_the_longest_name_has_retries_too(broker):
    async with broker.open(queues={broker.queue.ljust(200, "x"): {}}) as transport:
        await transport.send(Note(1))
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        await defer(transport, [delivery], 3)
        assert numbers(await take(transport, 1)) == [1]


async def test_a_user_who_may_not_have_retry_queues_is_told_and_keeps_its_counts(broker, caplog):
    queue, control = broker.queue, broker.server.control
    control("add_user", queue, "secret")
    control("set_permissions", queue, f"^{queue}", f"^({queue}|amq.default)$", f"^{queue}")
    async with open_transport(
        broker.dsn.replace("guest:guest", f"{queue}:secret"), SERIALIZER
    ) as t:
        await t.send(Note(1))
        [delivery] = await take(t, 1)
        assert not t.abilities.defers
        await t.record_attempts({delivery: 1})
        await broker.die(t)
        assert (await take(t, 1))[0].attempts == 1
    assert caplog.text.count(f"write and read {queue}.held.*") == 1


# Recording


async def test_thousands_of_records_may_overlap_with_every_settlement(broker):
    async with broker.open() as doomed:
        await doomed.send_many(notes(4000))
        taken = await take(doomed, 4000)
        acked, released, deferred, kept = (taken[n::4] for n in range(4))
        for delivery in taken:
            delivery.attempts, delivery.crashes = 3, 1
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(doomed.record_attempts, dict.fromkeys(taken, 3))
            nursery.start_soon(doomed.release, released)
            nursery.start_soon(defer, doomed, deferred, 60)
            for at in range(0, 1000, 20):
                assert not await doomed.ack(acked[at : at + 20])
        await assert_counts(doomed, ready=1000, delayed=1000, in_flight=1000)
        await broker.die(doomed)
    async with broker.open() as heir:
        again = await take(heir, 2000)
        await assert_counts(heir, delayed=1000, in_flight=2000)
    assert sorted(numbers(again)) == sorted(numbers(released + kept))
    assert {(d.attempts, d.crashes) for d in again} == {(3, 1)}


async def test_each_worker_has_a_holding_queue_that_the_next_one_reuses(broker):
    for _ in range(2):
        async with broker.open() as one, broker.open() as two, broker.open() as three:
            held = []
            await one.send_many(notes(3))
            for transport in one, two, three:
                held += await take(transport, 1)
            async with trio.open_nursery() as nursery:
                for transport, delivery in zip((one, two, three), held, strict=True):
                    nursery.start_soon(transport.record_attempts, {delivery: 1})
            for transport, delivery in zip((one, two, three), held, strict=True):
                assert not await transport.ack([delivery])
            await assert_counts(one)
    queues = broker.server.control("list_queues", "name").split()
    names = [name for name in queues if re.fullmatch(rf"{broker.queue}\.held\.\d+", name)]
    assert sorted(names) == [f"{broker.queue}.held.{number}" for number in range(3)]


async def test_stand_ins_that_a_holding_queue_still_has_go_home(broker, monkeypatch):
    monkeypatch.setattr(holding, "_TTL_SECONDS", DAY)
    async with broker.open() as doomed:
        await doomed.send_many(notes(2))
        first, _ = await take(doomed, 2)
        await doomed.record_attempts({first: 3})
        await broker.die(doomed)
    async with broker.open() as heir:
        [second] = await take(heir, 1)
        await heir.record_attempts({second: 1})
        [again] = await take(heir, 1)
        assert (numbers([again]), again.attempts, again.headers) == ([0], 3, first.headers)
        assert not await heir.ack([second, again])


async def test_a_record_that_fails_keeps_the_message_and_leaves_no_copy(broker, monkeypatch):
    publish = Publisher.publish

    async def unconfirmed(self, drafts):
        await publish(self, drafts)
        raise TransportError("no answer")

    async with broker.open() as transport:
        await transport.send(Note(1))
        [delivery] = await take(transport, 1)
        with monkeypatch.context() as patch:
            patch.setattr(Publisher, "publish", unconfirmed)
            with pytest.raises(TransportError, match="no answer"):
                await transport.record_attempts({delivery: 1})
        assert not delivery.recalled
        await assert_counts(transport, in_flight=1)
        assert not await transport.ack([delivery])
        await assert_nothing_comes(transport)


async def test_closing_keeps_a_recorded_retry_ahead_of_its_key(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(3), key="a")
        first, *_ = await take(transport, 3)
        first.delay = 60
        await transport.record_attempts({first: 0})
    async with broker.open() as transport:
        again = await take(transport, 3)
    assert numbers(again) == [0, 1, 2]
    assert 0 < again[0].delay < 60


# The stored format


async def test_the_id_and_the_time_are_amqps_own_properties(broker, other_client):
    async with broker.open() as transport:
        await transport.publish([Outgoing(b"1", {}, None, "order-7", 1_700_000_000.25)])
        with pytest.raises(MessageError, match="message_id"):
            await transport.publish([Outgoing(b"1", {}, None, "x" * 256)])
    sent = other_client("basic_get", broker.queue, no_ack=True).header.properties
    assert (sent.message_id, sent.headers) == ("order-7", {"X-Nexus-Sent-At": "1700000000.25"})
    assert sent.timestamp.timestamp() == 1_700_000_000


def test_a_stand_in_that_the_first_release_wrote_is_read_whole():
    properties = (
        b"\xb0\x40\x10application/json\0\0\0\x6d\x04typeS\0\0\0\x04Note"
        b"\x0bX-Nexus-KeyS\0\0\0\x01a\x10X-Nexus-Attemptsb\x02\x0fX-Nexus-SuspectS\0\0\0\x011"
        b"\x12X-Nexus-Stands-ForS\0\0\0\x0c3fa9c01b7e-1\x02\0\0\0\0\x65\x53\xf1\0"
    )
    d, _ = messages.read("id", messages.Content(properties, b"{}"))
    assert d.headers == {"type": "Note", "X-Nexus-Key": "a", "Content-Type": "application/json"}
    assert (d.key, d.attempts, d.suspect, d.crashes, d.delay) == (b"a", 2, True, 0, 0)
    assert (d.message_id, d.sent_at) == (None, 1_700_000_000)


@pytest.mark.parametrize("junk", ["soon", "nan", "inf", "-1", b"\xff", ["1"]])
async def test_nonsense_in_our_headers_means_no_wait(broker, junk):
    names = ("X-Nexus-Due", "X-Nexus-Wait", "X-Nexus-Crashes")
    async with broker.open() as transport:
        await transport.publish([Outgoing(b"1", dict.fromkeys(names, junk))])
        [delivery] = await take(transport, 1)
    assert (delivery.delay, delivery.crashes, delivery.headers) == (0, 0, {})
