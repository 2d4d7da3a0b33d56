"""Retries that wait in the broker, and what copies store."""

import asyncio
import re
import time
from types import SimpleNamespace

import pytest
import trio
from pamqp.commands import Basic

from nexus_trio import MessageError, Outgoing, TransportError
from nexus_trio.transports.amqp import messages, mover, quorum
from nexus_trio.transports.amqp.connection import Connection
from nexus_trio.transports.amqp.publisher import Publisher
from nexus_trio.transports.amqp.subscriptions import Purpose
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    Note,
    assert_counts,
    assert_nothing_comes,
    notes,
    numbers,
    take,
)
from tests.support.workers import until
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, defer, eventually

DAY = 86_400
QUORUM = {"arguments": {"x-queue-type": "quorum"}}


def set_clock(monkeypatch, offset):
    clock = SimpleNamespace(time=lambda: time.time() + offset, monotonic=time.monotonic)
    monkeypatch.setattr(messages, "time", clock)


@ON_BOTH
async def test_each_wait_ends_on_time_whatever_waits_beside_it(broker):
    waits = [30, 0.3, 6.5, 1.2, 5.1, 3, 60, 2.4]
    async with broker.open() as transport:
        await transport.send_many(notes(len(waits)))
        taken = await take(transport, len(waits))
        await defer(transport, taken[:1], waits[0])  # any new queues are old enough after this
        began = time.monotonic()
        for delivery, wait in zip(taken[1:], waits[1:], strict=True):
            delivery.delay = wait
        await transport.defer(taken[1:])
        for _ in range(6):
            [again] = await take(transport, 1)
            assert 0 <= time.monotonic() - began - waits[numbers([again])[0]] < 3
        await assert_counts(transport, delayed=2, in_flight=6)


async def test_large_retries_are_moved_through_a_file(broker, monkeypatch):
    monkeypatch.setattr("nexus_trio.transports.amqp.buffer.MEMORY_BYTES", 50_000)
    sent = [Outgoing(b"%d" % n * 20_000, {}) for n in range(30)]
    async with broker.open() as transport:
        await transport.publish(sent)
        await defer(transport, await take(transport, 30), 0.5)
        again = await take(transport, 30)
        await assert_counts(transport, in_flight=30)
    assert sorted(d.body for d in again) == sorted(each.body for each in sent)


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
    queues = broker.server.queue_names()
    assert sum(name.startswith(f"{broker.queue}.held.wait") for name in queues) == 6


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


async def test_a_fast_clock_does_not_lengthen_a_deferred_wait_by_much(broker, monkeypatch):
    async with broker.open() as transport:
        await transport.send(Note(1))
        taken, began = await take(transport, 1), time.monotonic()
        set_clock(monkeypatch, DAY)
        await defer(transport, taken, 1.2)
        set_clock(monkeypatch, 0)
        await take(transport, 1)
    assert 1.2 <= time.monotonic() - began < 10


async def test_a_fast_clock_does_not_lengthen_a_released_wait(broker, monkeypatch):
    async with broker.open() as transport:
        await transport.send(Note(1))
        [delivery] = await take(transport, 1)
        delivery.delay = 60
        set_clock(monkeypatch, DAY)
        await transport.release([delivery])
        set_clock(monkeypatch, 0)
        assert 50 < (await take(transport, 1))[0].delay <= 60


async def test_a_wait_queue_that_was_deleted_is_made_again(broker, other_client):
    async with broker.open() as transport:
        await transport.send(Note(1))
        taken = await take(transport, 1)
        other_client("queue_delete", f"{broker.queue}.held.wait.2h")
        await eventually(defer, transport, taken, DAY)
        await assert_counts(transport, delayed=1)


async def test_trouble_with_moving_is_logged_once_each_time_that_it_begins(
    broker, monkeypatch, caplog
):
    broken, calls = False, []

    async def step(*arguments):
        calls.append(broken)
        if broken:
            raise TransportError("out of order")
        return 0.01

    monkeypatch.setattr(mover.Mover, "_move_waits", step)
    monkeypatch.setattr(mover, "_LONGEST_REST_SECONDS", 0.01)
    async with broker.open() as transport:
        await transport.get(1, 1)
        for broken in True, False, True:  # noqa: B007
            calls.clear()
            await until(lambda: len(calls) > 30)
    assert caplog.text.count("out of order") == 2


async def test_what_the_broker_dead_letters_from_an_earlier_versions_queue_is_read_whole(
    broker, other_client
):
    old = f"{broker.queue}.held.retry.last"
    arguments = {"x-message-ttl": 250, **quorum.dead_lettering("", broker.queue)}
    other_client("queue_declare", old, durable=True, arguments=arguments)
    stored = {"X-Nexus-Attempts": 2, "X-Nexus-Due": str(time.time()), "X-Nexus-Wait": "0.25"}
    properties = Basic.Properties(headers={**stored, "X-Nexus-Priority": "9", "own": "kept"})
    async with broker.open() as transport:
        await transport.prepare()
        other_client("basic_publish", b"{}", routing_key=old, properties=properties)
        [again] = await take(transport, 1)
    assert (again.attempts, again.delay, again.headers["own"]) == (2, 0, "kept")
    assert not [name for name in again.headers if name.lower().startswith("x-")]
    assert other_client("basic_get", broker.queue, no_ack=True).header.properties.priority == 9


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
        delivery.attempts, delivery.delay, began = 2, 2, time.monotonic()
        assert not await transport.release([delivery])
        again = max(await take(transport, 2), key=lambda d: d.attempts)
    assert (numbers([again]), again.attempts, again.suspect) == ([0], 2, False)
    assert time.monotonic() - began >= 2


async def store_waits(transport):
    [delivery] = await take(transport, 1)
    await transport.record_attempts({delivery: 1})
    await defer(transport, [delivery], 60)


async def test_classic_queues_are_never_waited_for(broker, monkeypatch):
    monkeypatch.setattr(quorum, "SAVE_SECONDS", DAY)
    async with broker.open() as transport:
        await transport.send(Note(1))
        with trio.fail_after(PATIENCE):
            await store_waits(transport)
        await assert_counts(transport, delayed=1)


@ON_QUORUM
async def test_a_quorum_queue_is_waited_for_only_just_after_it_was_made(
    broker, other_client, monkeypatch
):
    async with broker.open() as first:
        await first.send_many(notes(4))
        await first.prepare()
        await trio.sleep(quorum.SAVE_SECONDS)
        slept = []

        async def sleep(seconds):
            slept.append(seconds)

        with monkeypatch.context() as patch:
            patch.setattr(quorum, "asyncio", SimpleNamespace(sleep=sleep))
            await store_waits(first)
        assert max(slept) <= 0
    monkeypatch.setattr(quorum, "SAVE_SECONDS", DAY)
    async with broker.open() as second:
        with trio.fail_after(PATIENCE):
            await store_waits(second)
    other_client("queue_delete", f"{broker.queue}.held.wait.30s")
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
    queues = broker.server.queue_names()
    names = [name for name in queues if re.fullmatch(rf"{broker.queue}.held.worker.\d+", name)]
    assert 3 <= len(names) <= 4  # one more is kept ready


async def test_a_running_worker_finds_the_stand_ins_of_those_that_came_and_died_later(broker):
    async with broker.open() as survivor:
        assert not await survivor.get(1, 1)
        await survivor._call(survivor.session.consumer.pause)
        async with broker.open() as one, broker.open() as two, broker.open() as three:
            await one.send_many(notes(3))
            for doomed in one, two, three:
                await doomed.record_attempts({(await take(doomed, 1))[0]: 2})
                await doomed._call(doomed.session.consumer.pause)
                await doomed.release(await take(doomed, len(doomed.session.consumer.buffer)))
            for doomed in one, two, three:
                await broker.die(doomed)
        assert [d.attempts for d in await take(survivor, 3)] == [2, 2, 2]


async def test_stand_ins_that_a_holding_queue_still_has_go_home(broker, monkeypatch):
    async def overlook(*arguments):
        pass

    monkeypatch.setattr(mover.Mover, "_empty_holding", overlook)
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


async def test_stand_ins_that_wait_for_a_slow_owner_are_not_taken_for_orphans(broker, other_client):
    """A classic queue sends only a few hundred messages ahead of what a connection has read."""

    def ready():
        name = f"{broker.queue}.held.worker.0"
        return other_client("queue_declare", name, passive=True).message_count

    async with broker.open(rpc_timeout=PATIENCE) as owner, broker.open() as other:
        await owner.send_many(notes(500))
        first, *rest = await take(owner, 500)
        await owner.record_attempts({first: 1})
        await owner._call(owner.session.consumer.pause)
        assert not await owner.get(10, PLENTY)
        socket = owner.session.consumer.connection._writer.transport
        owner._bridge.call_now(socket.pause_reading)
        await owner.publish([Outgoing(bytes(4 * 2**20), {})] * 5)  # the stand-ins are behind these
        async with trio.open_nursery() as nursery:
            nursery.start_soon(owner.record_attempts, dict.fromkeys(rest, 1))
            await until(ready)
            assert not await other.get(1, 1)  # a first fetch looks for orphans
            owner._bridge.call_now(socket.resume_reading)
        assert not await owner.ack([first, *rest, *await take(owner, 5)])
        await assert_counts(other)


@ON_QUORUM
async def test_orphans_go_home_though_their_queue_still_counts_a_consumer(broker, other_client):
    """Before RabbitMQ 4.3, it goes on counting a worker that dies with its node during a move."""

    async def take_one_and_cancel():
        arrived = asyncio.Event()
        connection = Connection(heir._settings, lambda *_: arrived.set())
        await connection.open()
        await connection.call(Basic.Qos(prefetch_count=1))
        await connection.call(Basic.Consume(queue=name, consumer_tag="gone"))
        await arrived.wait()
        await connection.call(Basic.Cancel("gone"))
        return connection

    name = f"{broker.queue}.held.worker.0"
    async with broker.open() as heir:
        await heir.prepare()
        for body in b"0", b"1":
            other_client("basic_publish", body, routing_key=name)
        connection = await heir._call(take_one_and_cancel)
        try:
            assert (await take(heir, 1))[0].body == b"1"
        finally:
            await heir._call(connection.close)


async def test_a_record_that_fails_keeps_the_message_and_leaves_no_copy(broker, monkeypatch):
    publish = Publisher.publish

    async def unconfirmed(self, publications):
        await publish(self, publications)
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


@ON_BOTH
async def test_a_holding_queue_that_another_client_consumes_too_is_left(broker):
    async with broker.open(rpc_timeout=1) as worker, broker.open() as other:
        await worker.send_many(notes(10))
        first, *rest = await take(worker, 10)
        await worker.record_attempts({first: 1})
        assert not await other.get(1, 1)
        start, name = other.session.consumer.subscriptions.start, f"{broker.queue}.held.worker.0"
        await other._call(start, Purpose.HOLD, name, broker.queue, 100)
        with pytest.raises(TransportError, match="did not arrive"):
            await worker.record_attempts(dict.fromkeys(rest, 1))
        await worker.record_attempts(dict.fromkeys(rest, 1))
        assert not await worker.ack([first, *rest])


async def test_a_stand_in_is_given_up_on_though_other_messages_keep_coming(broker):
    """No other copy can be made during that wait."""

    async def keep_busy():
        while True:
            await worker.send(Note(2))
            await worker.ack(await take(worker, 1))

    async with broker.open(rpc_timeout=1) as worker, broker.open() as other:
        await worker.send_many(notes(10))
        first, *rest = await take(worker, 10)
        await worker.record_attempts({first: 1})
        assert not await other.get(1, 1)
        await other._call(other.session.consumer.pause)
        start, name = other.session.consumer.subscriptions.start, f"{broker.queue}.held.worker.0"
        await other._call(start, Purpose.HOLD, name, broker.queue, 100)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_busy)
            with trio.fail_after(10), pytest.raises(TransportError, match="did not arrive"):
                await worker.record_attempts(dict.fromkeys(rest, 1))
            nursery.cancel_scope.cancel()
        assert not await worker.ack([first, *rest])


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
