"""What is committed, and what the next owner of a partition makes of it."""

import pytest
import trio
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from nexus_trio import Failure, RetryAfter
from tests.support import kafka_wire
from tests.support.brokers import PATIENCE, Note, assert_counts, notes, numbers, take
from tests.support.workers import until


def write_transactions(topic, *transactions):
    producer = topic.producer(**{"transactional.id": topic.topic})
    producer.init_transactions(PATIENCE)
    for commits, values in transactions:
        producer.begin_transaction()
        for number in values:
            producer.produce(topic.topic, b'{"number": %d}' % number)
        producer.flush(PATIENCE)
        (producer.commit_transaction if commits else producer.abort_transaction)(PATIENCE)


@pytest.mark.parametrize("gaps", [False, True])
async def test_a_stuck_first_message_is_not_skipped_and_the_rest_are_not_repeated(topic, gaps):
    topic.create()
    if gaps:
        write_transactions(topic, (True, [0, 1]), (False, [7]), (True, [2, 3, 4]), (False, [8]))
    else:
        await topic.send(notes(5))
    first, second = [], []

    def stuck_on_zero(number):
        if number == 0:
            raise RetryAfter(1)
        first.append(number)

    async with topic.working(stuck_on_zero):
        await until(lambda: len(first) == 4)
    assert (first, topic.committed()) == ([1, 2, 3, 4], 0)

    async with topic.working(second.append), topic.open() as observer:
        await assert_counts(observer)
    assert second == [0]
    assert topic.committed() == topic.watermarks(topic.topic)[1]


async def test_deleted_offsets_are_counted_and_the_rest_is_handled(topic, caplog):
    await topic.send(notes(10))
    async with topic.open() as transport:
        await transport.ack(await take(transport, 2))
    topic.admin("delete_records", [TopicPartition(topic.topic, 0, 7)])
    seen = []
    async with topic.working(seen.append):
        await until(lambda: len(seen) == 3)
    assert seen == [7, 8, 9]
    assert "deleted up to 5 message(s)" in caplog.text


async def test_an_offset_past_the_end_resumes_at_the_earliest(topic, caplog):
    await topic.send(notes(3))
    topic.ask(lambda c: c.commit(offsets=[TopicPartition(topic.topic, 0, 99)], asynchronous=False))
    seen = []
    async with topic.working(seen.append):
        await until(lambda: len(seen) == 3)
    assert (seen, topic.committed()) == ([0, 1, 2], 3)
    assert "Offset 99 is past the end" in caplog.text


async def test_lag_leaves_out_what_finished_ahead_of_the_commit(topic):
    async with topic.open() as transport:
        await transport.send_many(notes(10))
        await assert_counts(transport, ready=10)
        await transport.ack((await take(transport, 5))[1:])
        await assert_counts(transport, ready=6)


async def test_attempts_and_suspicion_survive_two_changes_of_owner(topic):
    async with topic.open() as doomed:
        await doomed.send_many(notes(3))
        _, second, third = await take(doomed, 3)
        await doomed.record_attempts({third: 2})
        await doomed.ack([second])
        await topic.die(doomed)
    await topic.send([Note(n) for n in range(3, 30)])
    async with topic.open() as heir:
        [first] = await take(heir, 1)
        first.attempts = 1
        await heir.release([first])
    async with topic.open() as last:
        taken = await take(last, 29)
    assert numbers(taken[:2]) == [0, 2]
    assert [(d.attempts, d.suspect) for d in taken[:2]] == [(1, True), (2, True)]
    assert not taken[-1].suspect


@pytest.mark.parametrize("reset", ["earliest", "latest"])
@pytest.mark.parametrize("code", [kafka_wire.LOADING, kafka_wire.NOT_COORDINATOR])
async def test_a_coordinator_that_loads_or_moves_causes_no_repeat_and_no_skip(
    topic, wire, code, reset
):
    await topic.send(notes(15))
    async with topic.open() as transport:
        await transport.ack(await take(transport, 5))
    wire.refuse_offsets(code, times=6)
    async with topic.open(auto_offset_reset=reset) as transport:
        with trio.fail_after(20):
            assert numbers(await take(transport, 10)) == list(range(5, 15))
        wire.refuse_offsets(code, times=2)
        assert (await transport.statistics()).ready == 10


async def test_counting_asks_about_no_other_topic(topic, wire):
    async with topic.open() as transport:
        await transport.send(Note(1))
        await transport.reject([Failure(*await take(transport, 1), "no")])
        await assert_counts(transport, failed=1)
        await transport.remove_failed(None)
        await assert_counts(transport)
    assert not wire.asked_for_every_topic()


async def test_a_compacted_topic_with_an_emptied_abort_marker_is_handled(topic, kafka):
    topic.create(**kafka_wire.COMPACTED)
    kafka_wire.write_an_empty_abort_marker(kafka, topic.topic)
    seen = []
    async with topic.working(seen.append):
        await until(lambda: 1 in seen)
    assert set(seen) == {0, 1}


async def test_a_record_with_a_header_name_that_is_not_utf_8_is_handled_and_can_be_parked(
    topic, kafka
):
    topic.create()
    kafka_wire.write_odd_header_names(kafka, topic.topic)
    async with topic.open() as transport:
        taken = await take(transport, 6)
        assert numbers(taken) == list(range(6))
        await transport.reject([Failure(taken[3], "no")])
        [failed] = await transport.list_failed()
    assert list(failed.headers) == [r"caf\xe9"]


async def test_a_new_partition_is_read_without_a_wait_of_minutes(topic):
    await topic.send(notes(1))
    seen = []
    async with topic.working(seen.append):
        await until(lambda: seen)
        topic.admin("create_partitions", [NewPartitions(topic.topic, 2)])
        await until(lambda: topic.partition_count() == 2)
        producer = topic.producer()
        producer.produce(topic.topic, b'{"number": 1}', partition=1)
        producer.flush(PATIENCE)
        await until(lambda: len(seen) == 2)
    assert seen == [0, 1]
