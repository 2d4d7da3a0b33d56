"""A topic that is deleted and made anew is read from its start, which takes topic ids."""

from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio
from aiokafka import TopicPartition as Name
from aiokafka.errors import KafkaConnectionError
from confluent_kafka import OFFSET_INVALID

from nexus_trio import ConfigurationError, Failure, TransportError, Worker
from nexus_trio.transports.kafka import clients, member
from tests.support import kafka_wire
from tests.support.brokers import PATIENCE, PLENTY, Note, assert_counts, notes, numbers, take
from tests.support.processes import wait_until
from tests.support.workers import until
from tests.transports.kafka.conftest import no_news

NEW = range(10, 20)


@pytest.fixture(autouse=True)
def probes(monkeypatch):
    """Call it to start them. Before that, one could make the topic anew before the test does."""
    monkeypatch.setattr(member, "_PROBE_SECONDS", 1000)
    return lambda: monkeypatch.setattr(member, "_PROBE_SECONDS", 1)


@pytest.fixture
def short_pauses(monkeypatch):
    """For tests that make their topics first, and so wait only for ids."""
    monkeypatch.setattr(clients, "_PAUSES", (0.05,) * len(clients._PAUSES))


def blank_ids(wire, applies=lambda name: True):
    """As a broker answers that knows the request, and has no id for the topic."""

    def edit(connection, request, answer):
        if answer.API_VERSION >= 10:
            answer.topics = [
                (code, name, bytes(16) if rest[1] and applies(name) else id, *rest)
                for code, name, id, *rest in answer.topics
            ]

    wire.edits[kafka_wire.METADATA] = edit


def two_in_three():
    """For `blank_ids`. The first answers for each topic are among them."""
    answers = Counter()

    def applies(name):
        answers[name] += 1
        return answers[name] % 3

    return applies


def write(topic, numbers):
    producer = topic.producer()
    for number in numbers:
        producer.produce(topic.topic, b'{"number": %d}' % number)
    producer.flush(PATIENCE)


def delete(topic, name):
    topic.admin("delete_topics", [name])
    wait_until(lambda: not topic._is_served(name), "the topic to go")


def refill(topic):
    delete(topic, topic.topic)
    topic.create()
    write(topic, NEW)


def starve(wire):
    """The member's fetches bring nothing, as when it all happens between two of them."""
    wire.edits[kafka_wire.FETCH] = no_news


async def stored_origin(transport):
    """Waits until the commit for the topic has one."""
    clients = transport.session.clients
    name = Name(clients.settings.topic, 0)
    with trio.fail_after(PATIENCE):
        while True:
            ledger = (await transport._call(clients.ledgers, [name])).get(name)
            if ledger is not None and ledger.origin:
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


async def leave_a_stale_commit(topic, wire):
    async with topic.open() as worker:
        old = await take(worker, 3)
        starve(wire)
        refill(topic)
        await worker.ack(old)  # Kafka takes this commit for the new topic
    wire.edits.clear()
    assert topic.committed() == 3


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


async def test_the_on_call_commands_do_not_believe_a_stale_commit(topic, wire):
    await topic.send(notes(3))
    await leave_a_stale_commit(topic, wire)
    async with topic.open() as operator:
        assert (await operator.statistics()).ready == len(NEW)
        assert await operator.purge() == len(NEW)
        await assert_counts(operator)
        await stored_origin(operator)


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


@pytest.mark.parametrize("ids", ["always", "at times"])
async def test_requeued_messages_are_kept_in_a_failed_topic_that_has_outgrown_a_commit(
    topic, wire, ids
):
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
    if ids == "at times":
        blank_ids(wire, two_in_three())
    async with topic.open() as heir:
        assert await heir.requeue_failed(None) == 3  # which deletes what it takes for finished
        await finish(heir, [3, 4, 5])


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


async def test_kafka_deletes_a_commit_that_has_no_id_with_its_topic(topic):
    await topic.send(notes(3))
    topic.commit_as_another_program(3)
    refill(topic)
    await until(lambda: topic.committed() == OFFSET_INVALID)
    async with topic.open() as worker:
        await finish(worker, NEW)


@pytest.mark.usefixtures("short_pauses")
class TestWithoutIds:
    @pytest.fixture(autouse=True)
    def one_ready_and_one_parked(self, topic):
        async def fill():
            async with topic.open() as worker:
                await worker.send_many(notes(2))
                await worker.reject([Failure(*await take(worker, 1), "no")])

        topic.create()
        topic.create(topic.failed_topic, retention_ms=-1)
        trio.run(fill)

    @pytest.mark.parametrize("lacking", ["both", "topic", "failed_topic"])
    async def test_a_worker_is_refused_before_its_lifespan(self, topic, wire, monkeypatch, lacking):
        @asynccontextmanager
        async def lifespan():
            pytest.fail("the lifespan was entered")
            yield

        worker = Worker(topic.dsn, lifespan=lifespan)

        @worker.handler
        async def on_note(note: Note): ...

        name = getattr(topic, lacking, topic.topic)
        if lacking == "both":
            kafka_wire.hide_topic_ids(monkeypatch)
        else:
            blank_ids(wire, name.__eq__)
        cures = r"Kafka 2\.8.*inter\.broker\.protocol\.version.*require_topic_id=false"
        with pytest.raises(ConfigurationError, match=f"no id for the topic {name},.*{cures}"):
            await worker.run()

    async def test_sending_and_looking_go_on(self, topic, without_ids):
        async with topic.open() as operator:
            await operator.send(Note(2))
            await assert_counts(operator, ready=2, failed=1)
            assert len(await operator.peek()) == 2
            assert (await operator.statistics_by_type())["Note"].ready == 2
            assert numbers(await operator.list_failed()) == [0]

    @pytest.mark.parametrize("command", ["purge", "requeue_failed", "remove_failed"])
    async def test_a_command_that_changes_something_needs_the_option(
        self, topic, without_ids, command
    ):
        arguments = [] if command == "purge" else [None]
        async with topic.open() as operator:
            with pytest.raises(ConfigurationError, match="require_topic_id=false"):
                await getattr(operator, command)(*arguments)
            await assert_counts(operator, ready=1, failed=1)
        async with topic.open(require_topic_id=False) as operator:
            assert await getattr(operator, command)(*arguments) == 1

    async def test_with_the_option_a_worker_runs_and_erases_no_id(self, topic, without_ids):
        topic.dsn += "&require_topic_id=false"
        async with topic.open() as worker:
            await finish(worker, [1])
            await stored_origin(worker)

    @pytest.mark.parametrize("lacking", ["topic", "failed_topic"])
    async def test_a_running_worker_waits_until_they_are_back(self, topic, wire, probes, lacking):
        async with topic.open() as worker:
            await finish(worker, [1])
            blank_ids(wire, getattr(topic, lacking).__eq__)
            probes()
            assignment = worker.session._member.assignment
            await until(lambda: assignment.trouble)
            write(topic, [2])
            await until(lambda: any(each.ready for each in list(assignment.partitions.values())))
            with pytest.raises(TransportError, match="tells no id"):
                await worker.get(1, PLENTY)
            wire.edits.clear()
            await until(lambda: not assignment.unchecked)
            await finish(worker, [2])

    async def test_a_worker_that_must_join_again_waits_for_them_too(self, topic, wire):
        async with topic.open() as worker:
            await finish(worker, [1])
            blank_ids(wire)
            worker.session._member.fatal = TransportError("gone")
            for reason in ("gone", "tells no id"):
                with pytest.raises(TransportError, match=reason):
                    await worker.get(1, PLENTY)
            wire.edits.clear()
            write(topic, [2])
            await finish(worker, [2])


async def test_a_worker_starts_though_the_first_answers_for_new_topics_lack_ids(topic, wire):
    blank_ids(wire, two_in_three())
    async with topic.open() as worker:
        await worker.prepare()


async def test_a_broker_that_falls_silent_is_not_taken_for_one_without_ids(topic, wire):
    def once(name):
        wire.edits[kafka_wire.METADATA] = fail
        return True

    def fail(connection, request, answer):
        raise KafkaConnectionError("silent")

    topic.create()
    async with topic.open() as worker:
        blank_ids(wire, once)
        with pytest.raises(TransportError):
            await worker.prepare()
        wire.edits.clear()


@pytest.mark.parametrize("who", ["heir", "purge"])
async def test_an_answer_without_an_id_does_not_vouch_for_a_stale_commit(topic, wire, who):
    await topic.send(notes(3))
    await leave_a_stale_commit(topic, wire)
    async with topic.open() as transport:
        await transport.prepare()
        blank_ids(wire, two_in_three())
        if who == "heir":
            await finish(transport, NEW)
        else:
            assert await transport.purge() == len(NEW)


async def test_with_the_option_ids_are_stored_as_soon_as_they_are_told(topic, wire, probes):
    await topic.send(notes(3))
    blank_ids(wire)
    async with topic.open(require_topic_id=False) as worker:
        await finish(worker, range(3))
        wire.edits.clear()
        probes()
        await stored_origin(worker)


async def test_with_the_option_a_stale_commit_is_still_not_believed(topic, wire):
    topic.dsn += "&require_topic_id=false"
    await topic.send(notes(3))
    await leave_a_stale_commit(topic, wire)
    async with topic.open() as heir:
        await finish(heir, NEW)
