"""Looking at a group's lag from outside the group, and purging it by a commit."""

import json
import time

import pytest
import trio
from aiokafka import TopicPartition

from nexus_trio import (
    ConfigurationError,
    Failure,
    Outgoing,
    PartialResultError,
    TransportStatistics,
    open_transport,
)
from nexus_trio.transports.kafka.backlog import Lag
from nexus_trio.transports.kafka.ledger import Ledger
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take

ODD = "it's 100% \\ \x1b[31m é"


def other(number, key=None, sent_at=None):
    return Outgoing(b'{"number": %d}' % number, {"type": ODD}, key, sent_at=sent_at)


async def fill(topic):
    """Note 0 waits for its retry, 1 is done, 2 is parked, 3 is requeued, and 4 is in flight."""
    async with topic.open() as worker:
        await worker.send_many(notes(5))
        retried, done, parked, requeued, _ = await take(worker, 5)
        await worker.ack([done])
        await worker.reject([Failure(parked, "no"), Failure(requeued, "no")])
        retried.delay = 300
        await worker.record_attempts({retried: 2})
    async with topic.open() as operator:
        await operator.requeue_failed(["0-3"])
        await operator.publish([other(5, b"\xff"), Outgoing(b"\xff", {}), other(7)])
        await operator.send(Note(8))


async def test_peek_and_the_counts_show_what_is_unfinished_and_change_nothing(topic):
    await fill(topic)
    async with topic.open() as operator:
        found = await operator.peek()
        assert [each.body for each in await operator.peek(limit=2)] == [m.body for m in found[:2]]
        assert [each.key for each in await operator.peek(type=ODD)] == [b"\xff", None]
        assert await operator.statistics_by_type() == {
            "Note": TransportStatistics(4, 0, 0, 1),
            ODD: TransportStatistics(2, 0, 0, 0),
            None: TransportStatistics(1, 0, 0, 0),
        }
        for state in "delayed", "in-flight":
            with pytest.raises(ConfigurationError, match="peek without a state"):
                await operator.peek(state=state)
        await assert_counts(operator, ready=7, failed=1)
        taken = await take(operator, 7)
    assert [each.type for each in found] == ["Note"] * 3 + [ODD, None, ODD, "Note"]
    assert {(m.message_id, m.body, m.sent_at, m.attempts) for m in found} == {
        (d.message_id, d.body, d.sent_at, d.attempts) for d in taken
    }
    assert [(m.attempts, round(m.due - time.time(), -2)) for m in found if m.due] == [(2, 300)]


async def test_peek_merges_the_partitions_by_age_and_ends_at_its_bytes(topic, monkeypatch):
    topic.create(partitions=3)
    async with topic.open() as operator:
        await operator.publish([other(n, b"%d" % n, sent_at=1000 + n) for n in range(12)])
        assert [each.sent_at for each in await operator.peek(limit=5)] == [*range(1000, 1005)]
        assert await operator.oldest_age() == pytest.approx(time.time() - 1000, abs=10)
        monkeypatch.setattr("nexus_trio.messenger.transport.PEEK_BYTES", 20)
        assert [each.sent_at for each in await operator.peek()] == [1000, 1001]


async def test_the_oldest_age_leaves_out_what_is_finished_or_not_due(topic):
    topic.create()
    async with topic.open() as worker:
        assert await worker.oldest_age() == 0
        await worker.publish([other(n, sent_at=time.time() - n) for n in (4000, 3000, 2000, 1000)])
        retried, parked, done, _ = await take(worker, 4)
        retried.delay = 300
        await worker.record_attempts({retried: 1})
        await worker.reject([Failure(parked, "no")])
        await worker.ack([done])
    async with topic.open() as operator:
        await operator.requeue_failed(None)
        assert 1000 <= await operator.oldest_age() < 1100


async def test_a_commit_during_a_look_brings_back_no_handled_requeue(topic, monkeypatch):
    async with topic.open() as worker:
        await worker.send_many(notes(2))
        await worker.reject([Failure(each, "no") for each in await take(worker, 2)])
        await worker.requeue_failed(None)
        await worker.ack(await take(worker, 1))
    async with topic.open() as operator:
        clients, failed = operator.session.clients, operator.session.failed
        ranges, name, answers = clients.ranges, TopicPartition(topic.failed_topic, 0), []

        async def and_then_a_worker_goes_on(its_topic, names):
            found = await ranges(its_topic, names)
            if name in found:
                answers.append(found[name])
                if len(answers) == 2:  # the first is for counting what is requeued
                    commit = found[name].stop + 1, ""
                    await failed.copy_commit(commit)
                    await clients.admin.commit_for(topic.group, {name: commit})
            return found

        monkeypatch.setattr(clients, "ranges", and_then_a_worker_goes_on)
        assert [json.loads(each.body)["number"] for each in await operator.peek()] == [1]
        assert await operator.peek() == []


async def test_a_purge_leaves_parked_messages_and_other_groups_alone(topic):
    await fill(topic)
    async with topic.open() as operator:
        assert await operator.purge() == 7
        assert await operator.purge() == 0
        await assert_counts(operator, failed=1)
        await operator.send(Note(9))
        assert numbers(await take(operator, 1)) == [9]
        await assert_counts(operator, ready=1, failed=1)
    async with open_transport(f"{topic.dsn}2", SERIALIZER) as another_group:
        await assert_counts(another_group, ready=10)


async def test_purged_requeued_messages_stay_so_when_the_group_is_deleted(topic):
    await fill(topic)
    async with topic.open() as operator:
        await operator.purge()
    topic.admin("delete_consumer_groups", [topic.group])
    async with topic.open() as operator:
        await assert_counts(operator, ready=9, failed=1)


@pytest.mark.parametrize(("type", "count", "left"), [(ODD, 2, 5), ("Note", 4, 3)])
async def test_a_purge_of_one_type_keeps_the_others_as_they_were(topic, type, count, left):
    await fill(topic)
    async with topic.open() as operator:
        kept = [each for each in await operator.peek() if each.type != type]
        assert await operator.purge(type) == count
        await assert_counts(operator, ready=left, failed=1)
        taken = await take(operator, left)
        assert {(d.message_id, d.attempts, d.delay > 200) for d in taken} == {
            (m.message_id, m.attempts, m.due is not None) for m in kept
        }
        await operator.ack(taken)
        await assert_counts(operator, failed=1)


async def test_a_worker_gets_in_order_what_lay_among_a_purged_flood(topic):
    async with topic.open() as operator:
        for number in range(5):
            await operator.publish([other(0)] * 500)
            await operator.send_many([Note(200 * number + n) for n in range(200)])
        assert await operator.purge(ODD) == 2500
        assert numbers(await take(operator, 1000)) == [*range(1000)]


@pytest.mark.parametrize("others", [5500, 7000])
async def test_a_purge_that_no_commit_can_hold_changes_nothing(topic, others):
    async with topic.open() as operator:
        await operator.publish([other(0)])
        await operator.send_many(notes(others))
        await operator.publish([other(1)])
        with pytest.raises(ConfigurationError, match="nothing was purged; purge all types"):
            await operator.purge(ODD)
        await assert_counts(operator, ready=others + 2)


async def test_beside_a_worker_one_can_look_but_not_purge(topic):
    async with topic.open() as worker, topic.open() as operator:
        await worker.send_many(notes(2))
        [held] = await take(worker, 1)
        assert len(await operator.peek()) == 2
        with pytest.raises(ConfigurationError, match="stop its workers"):
            await operator.purge()
        await assert_counts(operator, ready=2)
        assert not held.recalled
        assert not await worker.ack([held])


def test_long_finished_stretches_are_not_read():
    ledger = Ledger(90_000)
    ledger.pending = dict.fromkeys([3, 20, 25, 50_000])
    lag = Lag(TopicPartition("t", 0), ledger, range(10, 90_005))
    assert [(span.start, span.stop) for span in lag.spans(0) if span] == [
        (20, 26), (50_000, 50_001), (90_000, 90_005)
    ]  # fmt: skip


async def test_a_scan_that_runs_out_of_time_says_what_it_has_not_read(topic):
    topic.create(partitions=2)
    async with topic.open() as operator:
        await operator.send_many(notes(4000), key=lambda note: str(note.number))
        await operator.publish([other(0)])
        with pytest.raises(PartialResultError) as counted:
            await operator.statistics_by_type(scan_seconds=0)
        with pytest.raises(PartialResultError) as searched:
            await operator.peek(type=ODD, scan_seconds=0)
        assert counted.value.found == {"Note": TransportStatistics(1000, 0, 0, 0)}
        assert searched.value.found == []
        assert {(cut.value.read, cut.value.unread) for cut in (counted, searched)} == {(1000, 3001)}
        assert len(await operator.peek(scan_seconds=0)) == 20
        assert len(await operator.peek(type=ODD, scan_seconds=60)) == 1


async def partitions_of(worker):
    """The failed topic's one partition counts too."""
    await worker.get(1, 1)
    return len(worker.session._member.assignment.partitions)


async def test_a_worker_reads_the_age_of_its_own_partitions_only(topic):
    topic.create(partitions=2)
    async with topic.open() as one, topic.open() as two, topic.open() as operator:
        with trio.fail_after(60):
            while {await partitions_of(one), await partitions_of(two)} != {1, 2}:
                await trio.sleep(0.01)
        recent = [other(n, b"%d" % n, sent_at=time.time() - 1000) for n in range(12)]
        await operator.publish([other(0, b"old", sent_at=time.time() - 5000), *recent])
        ages = [round(await each.oldest_age(), -3) for each in (one, two, operator)]
        assert (sorted(ages[:2]), ages[2]) == ([1000, 5000], 5000)
