"""A topic that is deleted and made anew is read from its start, with or without topic ids."""

import itertools
import time

import pytest
import trio
from aiokafka import TopicPartition as Name
from confluent_kafka import TopicPartition

from nexus_trio import Failure, TransportError
from nexus_trio.transports.kafka import member
from nexus_trio.transports.kafka.origin import Witness
from nexus_trio.transports.kafka.verifying import was_made_anew
from tests.support import kafka_wire
from tests.support.brokers import PATIENCE, Note, assert_counts, notes, numbers, take
from tests.support.processes import wait_until
from tests.support.workers import until

NEW = range(10, 20)


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """Call it to start them. Before that, one could make the topic anew before the test does."""
    monkeypatch.setattr(member, "_PROBE_SECONDS", 1000)
    return lambda: monkeypatch.setattr(member, "_PROBE_SECONDS", 1)


def write(topic, numbers, **fields):
    producer = topic.producer()
    for number in numbers:
        producer.produce(topic.topic, b'{"number": %d}' % number, **fields)
    producer.flush(PATIENCE)


def delete(topic, name):
    topic.admin("delete_topics", [name])
    wait_until(lambda: not topic._is_served(name), "the topic to go")


def refill(topic, numbers=NEW, **fields):
    delete(topic, topic.topic)
    topic.create()
    write(topic, numbers, **fields)


def starve(wire):
    """The member's fetches bring nothing, as when it all happens between two of them."""

    def edit(connection, request, answer):
        if not is_for_a_witness(request):
            answer.topics = []

    wire.edits[kafka_wire.FETCH] = edit


def is_for_a_witness(request):
    return request.API_KEY == kafka_wire.FETCH and request._max_bytes == 1


def answer_for_witnesses(wire, code=0, change=lambda raw: b""):
    def edit(connection, request, answer):
        if is_for_a_witness(request):
            [(_, partitions)] = answer.topics
            partitions[:] = [(n, code, *rest, change(raw)) for n, _, *rest, raw in partitions]

    wire.edits[kafka_wire.FETCH] = edit


async def stored_origin(transport, condition=lambda origin: origin):
    """Waits until the commit for the topic has one that meets the condition."""
    clients = transport.session.clients
    name = Name(clients.settings.topic, 0)
    with trio.fail_after(PATIENCE):
        while True:
            ledger = (await transport._call(clients.ledgers, [name])).get(name)
            if ledger is not None and condition(ledger.origin):
                return ledger.origin
            await trio.sleep(0.02)


async def finish(transport, wanted):
    """Take and ack until all of these have come."""
    missing = set(wanted)
    with trio.move_on_after(20):
        while missing:
            await transport.ack(taken := await take(transport, 1))
            missing -= set(numbers(taken))
    assert not missing, "these were skipped"


async def leave_a_stale_commit(topic, wire, make_anew, count=3):
    async with topic.open() as worker:
        old = await take(worker, count)
        starve(wire)
        make_anew()
        await worker.ack(old)  # Kafka takes this commit for the new topic
    wire.edits.clear()
    assert topic.committed() == count


@pytest.mark.usefixtures("with_and_without_ids")
@pytest.mark.parametrize("who", ["the same worker", "its heir"])
async def test_a_topic_that_is_refilled_past_our_offset_is_read_from_its_start(
    topic, wire, who, probes, caplog
):
    await topic.send(notes(3))
    async with topic.open() as transport:
        old = await take(transport, 3)
        starve(wire)
        refill(topic)
        await transport.ack(old)
        wire.edits.clear()
        await finish(transport, NEW[3:])  # which must not vouch for the offsets before them
        if who == "the same worker":
            probes()
            await finish(transport, NEW[:3])
    if who == "its heir":
        async with topic.open() as heir:
            await finish(heir, NEW)
    assert "was deleted and made anew" in caplog.text


@pytest.mark.usefixtures("with_and_without_ids")
async def test_the_on_call_commands_do_not_believe_a_stale_commit(topic, wire):
    await topic.send(notes(3))
    await leave_a_stale_commit(topic, wire, lambda: refill(topic))
    async with topic.open() as operator:
        assert (await operator.statistics()).ready == len(NEW)
        assert await operator.purge() == len(NEW)
        await assert_counts(operator)
        await stored_origin(operator)


@pytest.mark.usefixtures("with_and_without_ids")
async def test_parked_messages_are_found_in_a_failed_topic_that_has_outgrown_the_old(topic):
    await topic.send(notes(3))
    async with topic.open() as worker:
        old, *new = await take(worker, 3)
        await worker.reject([Failure(old, "no")])
        await assert_counts(worker, ready=2, failed=1)
        delete(topic, topic.failed_topic)
        topic.create(topic.failed_topic, retention_ms=-1)
        await worker.reject([Failure(each, "no") for each in new])
        assert await worker.remove_failed(["0-1"]) == 1


@pytest.mark.usefixtures("with_and_without_ids")
async def test_requeued_messages_are_kept_in_a_failed_topic_that_has_outgrown_a_commit(topic, wire):
    await topic.send(notes(6))
    async with topic.open() as worker:
        taken = await take(worker, 6)
        await worker.reject([Failure(each, "no") for each in taken[:3]])
        await worker.requeue_failed(None)
        requeued = await take(worker, 3)
        starve(wire)
        delete(topic, topic.failed_topic)
        topic.create(topic.failed_topic, retention_ms=-1)
        await worker.reject([Failure(each, "no") for each in taken[3:]])
        await worker.ack(requeued)  # Kafka takes this commit for the new topic
    wire.edits.clear()
    async with topic.open() as heir:
        assert await heir.requeue_failed(None) == 3  # which deletes what it takes for finished
        await finish(heir, [3, 4, 5])


@pytest.mark.usefixtures("with_and_without_ids")
async def test_a_member_that_starts_at_the_latest_skips_nothing_of_a_new_topic(topic, wire):
    topic.create()
    async with topic.open(auto_offset_reset="latest") as worker:
        await worker.get(1, 1)  # it joins
        await until(lambda: topic.committed() == 0)
        write(topic, [0])
        await finish(worker, [0])
        starve(wire)
        refill(topic)
        group = worker.session._member._consumer._coordinator
        [partition] = [p for p in worker.session._member._partitions if p.name[0] == topic.topic]
        partition.end_cleanly = lambda: None  # so that the new topic has no commit
        await worker._call(_rejoin, group)
        await until(lambda: not partition.owned)
        wire.edits.clear()
        await finish(worker, NEW)


async def _rejoin(coordinator):
    coordinator.request_rejoin()


@pytest.mark.usefixtures("without_ids")
class TestWithoutIds:
    async def test_new_records_with_the_old_timestamps_are_told_apart(self, topic, wire):
        topic.create()
        write(topic, range(3), timestamp=(then := int(time.time() * 1000)))
        await leave_a_stale_commit(topic, wire, lambda: refill(topic, timestamp=then))
        async with topic.open() as heir:
            await finish(heir, NEW)

    async def test_a_new_topic_that_ends_among_finished_offsets(self, topic, wire):
        await topic.send(notes(5))
        async with topic.open() as worker:
            await worker.ack((await take(worker, 5))[1:])
        async with topic.open() as worker:  # its witness is the last of them
            oldest = await take(worker, 1)
            starve(wire)
            refill(topic, NEW[:3], timestamp=int(time.time() * 1000) - 3_600_000)
            await worker.release(oldest)
        wire.edits.clear()
        async with topic.open() as heir:
            await finish(heir, NEW[:3])

    @pytest.mark.parametrize("expired", [False, True])
    async def test_a_worker_that_has_read_nothing(self, topic, wire, probes, expired):
        await topic.send(notes(3))
        topic.commit_as_another_program(3)
        if expired:
            topic.admin("delete_records", [TopicPartition(topic.topic, 0, 3)])
        async with topic.open() as worker:
            await worker.get(1, 1)  # it joins
            await stored_origin(worker)
            starve(wire)
            refill(topic)
            wire.edits.clear()
            probes()
            await finish(worker, NEW)

    async def test_a_new_topic_whose_retention_has_passed_the_first_witness(self, topic, wire):
        await topic.send(notes(1))
        async with topic.open() as worker:
            old = await take(worker, 1)
            write(topic, range(1, 5))
            old += await take(worker, 4)
            starve(wire)
            refill(topic)
            await worker.ack(old)
        wire.edits.clear()
        topic.admin("delete_records", [TopicPartition(topic.topic, 0, 2)])
        async with topic.open() as heir:
            await finish(heir, NEW[2:])

    async def test_a_new_topic_whose_compaction_has_dropped_the_witness(self, topic, wire):
        def make_anew():
            delete(topic, topic.topic)
            topic.create(**kafka_wire.COMPACTED)
            write(topic, [10], key="kept")
            write(topic, [11, 12], key="old")

        topic.create()
        for number in range(3):
            write(topic, [number], timestamp=int(time.time() * 1000) - 9000 + 1000 * number)
        async with topic.open() as worker:
            await finish(worker, range(3))
        await topic.send([Note(3)])
        async with topic.open() as worker:
            old = await take(worker, 1)
            starve(wire)
            make_anew()
            await worker.ack(old)
        wire.edits.clear()

        def is_compacted():
            write(topic, [99, 99], key="old")
            return topic.read(2)[1].offset() > 3

        wait_until(is_compacted, "compaction")
        async with topic.open() as heir:
            await finish(heir, [10])

    @pytest.mark.parametrize("by", ["retention", "compaction"])
    async def test_nothing_is_replayed_when_kafka_drops_the_witness(
        self, topic, probes, by, caplog
    ):
        topic.create(**kafka_wire.COMPACTED if by == "compaction" else {})
        write(topic, [0], key="kept")
        write(topic, [1], key="old")
        async with topic.open() as worker:
            await finish(worker, [0, 1])
            probes()
            await stored_origin(worker, lambda witness: witness.offset == 1)
        write(topic, [2], key="next")

        def is_compacted():
            write(topic, [99], key="old")  # the newest segment is never compacted
            return topic.read(2)[1].offset() > 1

        if by == "retention":
            topic.admin("delete_records", [TopicPartition(topic.topic, 0, 2)])
        else:
            wait_until(is_compacted, "compaction")
        async with topic.open() as heir:
            assert numbers(await take(heir, 1)) == [2]
        assert "made anew" not in caplog.text

    @pytest.mark.parametrize(
        "answer",
        [
            pytest.param({}, id="not shown yet"),
            pytest.param({"code": kafka_wire.CORRUPT}, id="called corrupt"),
            pytest.param({"change": lambda raw: raw[:-2] + b"??"}, id="damaged"),
        ],
    )
    async def test_a_record_that_cannot_be_read_stalls_nothing_and_replays_nothing(
        self, topic, wire, answer, caplog
    ):
        topic.create()
        write(topic, [0])  # in a batch of its own
        write(topic, [1, 2])
        topic.commit_as_another_program(1)
        answer_for_witnesses(wire, **answer)
        async with topic.open() as worker:
            await worker.ack(taken := await take(worker, 1))
        assert numbers(taken) == [1]
        wire.edits.clear()
        async with topic.open() as heir:
            assert numbers(await take(heir, 1)) == [2]
        assert "made anew" not in caplog.text

    async def test_a_check_that_fails_is_made_again(self, topic, wire, probes, caplog):
        await topic.send(notes(3))
        async with topic.open() as worker:
            await finish(worker, range(3))
            starve(wire)
            refill(topic)
            answer_for_witnesses(wire, kafka_wire.NOT_LEADER)
            probes()
            await until(lambda: "Will check again" in caplog.text)
            await finish(worker, NEW[3:])
            assert "was deleted and made anew" not in caplog.text
            wire.edits.clear()
            await finish(worker, NEW[:3])

    async def test_a_worker_that_is_over_its_quota_still_checks(self, topic, wire, probes):
        turns = itertools.count()

        def throttle(connection, request, answer):
            if is_for_a_witness(request) and next(turns) % 2 == 0:
                answer.topics = []

        await topic.send(notes(3))
        async with topic.open() as worker:
            await finish(worker, range(3))
            starve(wire)
            refill(topic)
            wire.edits[kafka_wire.FETCH] = throttle
            probes()
            await finish(worker, NEW)

    async def test_a_record_with_an_odd_header_name_can_be_a_witness(self, topic, kafka):
        topic.create()
        kafka_wire.write_odd_header_names(kafka, topic.topic)
        async with topic.open() as worker:
            await finish(worker, range(4))
        for number in (4, 5):
            async with topic.open() as heir:
                await heir.ack(taken := await take(heir, 1))
            assert numbers(taken) == [number]

    async def test_a_short_log_is_believed_only_of_a_broker_that_still_leads(self, topic, wire):
        def no_leaders(connection, request, answer):
            for *_, partitions in answer.topics:
                partitions[:] = [(code, n, -1, *rest) for code, n, _, *rest in partitions]

        await topic.send(notes(1))
        ahead = Witness(0, 5, 1, 5, 1)
        async with topic.open() as transport:
            clients = transport.session.clients
            found = await transport._call(clients.topic, topic.topic)
            assert await transport._call(was_made_anew, clients, found, ahead)
            wire.edits[kafka_wire.METADATA] = no_leaders
            with pytest.raises(TransportError, match="no leader"):
                await transport._call(was_made_anew, clients, found, ahead)


@pytest.mark.parametrize("anew", [False, True])
async def test_a_witness_still_counts_once_the_brokers_tell_ids(topic, wire, anew):
    await topic.send(notes(4))
    with pytest.MonkeyPatch.context() as before_the_upgrade:
        kafka_wire.hide_topic_ids(before_the_upgrade)
        await leave_a_stale_commit(topic, wire, lambda: anew and refill(topic))
    async with topic.open() as heir:
        assert numbers(await take(heir, 1)) == [NEW[0] if anew else 3]
        await stored_origin(heir, lambda origin: not isinstance(origin, Witness))


async def test_no_witness_is_read_where_brokers_tell_ids(topic, wire, probes):
    await topic.send(notes(2))
    probes()
    for number in range(2):
        async with topic.open() as worker:
            await finish(worker, [number])
            await worker.statistics()
    assert not any(map(is_for_a_witness, wire.requests))
