"""Sends share requests, and none of them harms another."""

import json

import pytest
import trio

from nexus_trio import Failure, MessageError, TransportError
from tests.support.brokers import Note, notes, take
from tests.support.kafka_wire import PRODUCE
from tests.support.workers import until


def stored(topic):
    return [json.loads(r.value())["number"] for r in topic.read(topic.watermarks(topic.topic)[1])]


async def test_a_hundred_tasks_share_requests_and_each_keeps_its_order(topic, wire):
    async def send_five(task):
        for turn in range(5):
            await transport.send(Note(5 * task + turn))

    wire.delay = 0.05
    async with topic.open() as transport, trio.open_nursery() as nursery:
        for task in range(100):
            nursery.start_soon(send_five, task)
    assert wire.count(PRODUCE) < 500 / 10
    assert sorted(stored(topic), key=lambda number: number // 5) == list(range(500))


async def test_messages_that_each_fit_the_topic_are_sent_whatever_their_sum(topic):
    topic.create(max_message_bytes=128 * 1024)
    await topic.send([Note(number, "x" * 1000) for number in range(500)])
    assert stored(topic) == list(range(500))


@pytest.mark.parametrize(
    ("bad", "key", "cause"),
    [(Note(-1, "x" * 30_000), "k", "larger than max.message.bytes"), (Note(-1), None, "a key")],
    ids=["too large", "no key"],
)
async def test_a_refused_or_cancelled_send_harms_no_other(topic, bad, key, cause):
    topic.create(max_message_bytes=20_000, cleanup_policy="compact")

    async def send_three(task):
        for turn in range(3):
            await transport.send(Note(3 * task + turn), key=f"{task}-{turn}")

    async def send_bad():
        with pytest.raises(MessageError, match=cause):
            await transport.send(bad, key=key)

    async def send_and_give_up():
        with trio.move_on_after(0.01):
            await transport.send(Note(1000), key="impatient")

    async with topic.open(linger_ms=50) as transport, trio.open_nursery() as nursery:
        nursery.start_soon(send_and_give_up)
        for task in range(50):
            nursery.start_soon(send_three, task)
            if task % 20 == 10:
                nursery.start_soon(send_bad)
    numbers = [number for number in stored(topic) if number != 1000]
    assert sorted(numbers, key=lambda number: number // 3) == list(range(150))


@pytest.mark.parametrize("limit", ["max.message.bytes", "max_request_size"])
async def test_the_error_of_a_batch_says_what_became_of_the_rest(topic, limit):
    topic.create(max_message_bytes=20_000)
    options = {limit: 20_000} if limit == "max_request_size" else {}
    async with topic.open(**options) as transport:
        with pytest.raises(MessageError, match=rf"(?s){limit}.*refused 1 of 3 messages.* index 1"):
            await transport.send_many([Note(0), Note(1, "x" * 30_000), Note(2)])
    assert stored(topic) == [0, 2]


def too_few_replicas(topic):
    def edit(connection, request, answer):
        for name, partitions in answer.topics:
            if name == topic.topic:
                partitions[:] = [(number, 19, *rest) for number, _, *rest in partitions]

    return edit


async def test_a_send_that_times_out_names_the_cause_and_harms_no_later_one(
    topic, wire, monkeypatch
):
    async def send_and_time_out():
        monkeypatch.setattr("nexus_trio.transports.kafka.writer.SEND_SECONDS", 2)
        with pytest.raises(TransportError, match="NOT_ENOUGH_REPLICAS"):
            await transport.send(Note(1))
        del wire.edits[PRODUCE]

    async with topic.open() as transport, trio.open_nursery() as nursery:
        await transport.send(Note(0))
        wire.edits[PRODUCE] = too_few_replicas(topic)
        nursery.start_soon(send_and_time_out)
        await until(lambda: wire.count(PRODUCE) > 1)
        monkeypatch.setattr("nexus_trio.transports.kafka.writer.SEND_SECONDS", 30)
        await transport.send(Note(2))
    assert stored(topic) == [0, 1, 2]


async def test_a_send_that_waits_delays_no_renewal_ack_or_parking(topic, wire):
    await topic.send(notes(2))
    async with topic.open() as transport, trio.open_nursery() as nursery:
        first, second = await take(transport, 2)
        wire.edits[PRODUCE], before = too_few_replicas(topic), wire.count(PRODUCE)
        nursery.start_soon(transport.send, Note(2))
        await until(lambda: wire.count(PRODUCE) > before + 1)
        assert not await transport.renew([first, second])
        assert not await transport.ack([first])
        assert not await transport.reject([Failure(second, "no")])
        assert len(nursery.child_tasks) == 1
        del wire.edits[PRODUCE]
    assert stored(topic) == [0, 1, 2]
