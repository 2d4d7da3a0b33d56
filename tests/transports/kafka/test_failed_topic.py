"""The failed store as a topic."""

import json
import random
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import PolicyViolationError
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from nexus_trio import ConfigurationError, Failure, MessageError, Outgoing
from tests.support import kafka_wire
from tests.support.brokers import Kafka, Note, assert_counts, notes, numbers, take
from tests.support.processes import Project
from tests.support.workers import until
from tests.transports.kafka.conftest import no_news

NOISE = random.Random(0).randbytes(10_000).hex()  # does not compress


def refuse(number):
    raise ValueError(NOISE if number == 0 else "🦉" * 100_000)


async def park(transport, count):
    assert not await transport.reject([Failure(d, "no") for d in await take(transport, count)])


async def test_a_compacted_failed_topic_is_refused_at_the_start(topic):
    topic.create(topic.failed_topic, cleanup_policy="compact")
    with pytest.RaisesGroup(pytest.RaisesExc(ConfigurationError, match="compacted")):
        async with topic.working(refuse):
            pass


async def test_a_record_near_the_size_limit_is_parked_and_requeued(topic):
    topic.create(max_message_bytes=2_000_000)
    await topic.send([Note(1, "x" * 1_999_800)])
    async with topic.working(refuse), topic.open() as operator:
        await assert_counts(operator, failed=1)
        assert await operator.requeue_failed(None) == 1
        await assert_counts(operator, failed=1)
        [failed] = await operator.list_failed()
    assert operator.serializer.decode(failed.body, failed.headers) == Note(1, "x" * 1_999_800)


async def test_the_failed_topic_has_room_for_the_largest_message_and_its_note(topic):
    topic.create(max_message_bytes=300_000)
    async with topic.open() as transport:
        await transport.prepare()
    assert topic.configuration(topic.failed_topic)["max.message.bytes"] == str(300_000 + 2**16)


async def test_a_service_that_allows_no_larger_limit_gets_the_sources(topic, monkeypatch):
    create = AIOKafkaAdminClient.create_topics

    async def with_a_policy(admin, new_topics):
        [new] = new_topics
        if int(new.topic_configs["max.message.bytes"]) > 300_000:
            return SimpleNamespace(
                topic_errors=[(new.name, PolicyViolationError.errno, "too large")]
            )
        return await create(admin, new_topics)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", with_a_policy)
    topic.create(max_message_bytes=300_000)
    async with topic.open() as transport:
        await transport.prepare()
    assert topic.configuration(topic.failed_topic)["max.message.bytes"] == "300000"


async def test_a_record_that_fitted_only_by_compression_is_parked_and_requeued(topic):
    topic.create(max_message_bytes=100_000)
    large = Note(1, "x" * 2_000_000)
    async with topic.open(compression_type="lz4") as sender:
        await sender.send_many([Note(0), large])
    async with topic.open() as transport:
        await park(transport, 2)
        assert await transport.requeue_failed(None) == 2
        again = await take(transport, 2)
    assert [transport.serializer.decode(d.body, d.headers) for d in again] == [Note(0), large]


async def test_a_message_that_cannot_be_parked_causes_no_second_copy_of_the_others(topic):
    topic.create(topic.failed_topic, max_message_bytes=2000)
    async with topic.open() as transport:
        await transport.send_many([Note(0), Note(1, NOISE), Note(2)])
        failures = [Failure(delivery, "no") for delivery in await take(transport, 3)]
        for _ in range(2):
            with pytest.raises(MessageError, match=f"max.message.bytes of {topic.failed_topic}"):
                await transport.reject(failures)
        assert numbers(await transport.list_failed()) == [0, 2]


async def test_a_failed_topic_that_is_deleted_comes_back_without_a_retention_limit(topic):
    await topic.send(notes(1))
    async with topic.open() as transport:
        [delivery] = await take(transport, 1)
        topic.admin("delete_topics", [topic.failed_topic])
        await until(lambda: topic._is_served(topic.failed_topic))
        await transport.release([delivery])
        await park(transport, 1)
        await assert_counts(transport, failed=1)
    assert topic.configuration(topic.failed_topic)["retention.ms"] == "-1"


async def test_a_commit_for_a_deleted_failed_topic_finishes_nothing_in_the_new_one(
    topic, wire, monkeypatch
):
    monkeypatch.setattr("nexus_trio.transports.kafka.member._PROBE_SECONDS", 1000)
    await topic.send(notes(4))
    async with topic.open() as worker:
        *old, last = await take(worker, 4)
        await worker.reject([Failure(delivery, "no") for delivery in old])
        await worker.requeue_failed(None)
        requeued = await take(worker, 3)
        wire.edits[kafka_wire.FETCH] = no_news  # as for a worker that is too busy to fetch
        topic.admin("delete_topics", [topic.failed_topic])
        await until(lambda: not topic._is_served(topic.failed_topic))
        topic.create(topic.failed_topic, retention_ms=-1)
        await worker.ack(requeued)  # Kafka takes this commit for the new topic
        await worker.reject([Failure(last, "no")])
    wire.edits.clear()
    async with topic.open() as heir:
        assert await heir.requeue_failed(None) == 1
        start, end = topic.watermarks(topic.failed_topic)
        assert start < end, "the requeued message was deleted"
        await assert_counts(heir, ready=1)
        assert numbers(await take(heir, 1)) == [3]


async def test_a_commit_past_the_end_of_the_failed_topic_finishes_nothing(topic):
    """Such is the commit for a topic that was truncated."""
    async with topic.open() as worker:
        await worker.send(Note(1))
        await park(worker, 1)
    async with topic.open() as heir:
        commits = {TopicPartition(topic.failed_topic, 0): (99, "")}
        await heir._call(heir.session.clients.admin.commit_for, topic.group, commits)
        assert await heir.requeue_failed(None) == 1
        assert topic.watermarks(topic.failed_topic) == (1, 2), "the requeued message was deleted"
        await assert_counts(heir, ready=1)
        assert numbers(await take(heir, 1)) == [1]


async def test_a_message_that_is_parked_and_counted_during_a_trim_is_kept(topic):
    async def after_a_worker_fails_again(names):
        del clients.ledgers
        await failed.park([Failure(delivery, "again")])
        await clients.admin.commit_for(topic.group, {names[0]: (2, "")})  # past the requeue
        assert await failed.count() == (1, 0)  # as another task of the operator's might
        return await clients.ledgers(names)

    async with topic.open() as worker:
        await worker.send(Note(1))
        [delivery] = await take(worker, 1)
        await worker.reject([Failure(delivery, "no")])
    async with topic.open() as operator:
        clients, failed = operator.session.clients, operator.session.failed
        clients.ledgers = after_a_worker_fails_again
        assert await operator.requeue_failed(None) == 1
        assert [each.error for each in await operator.list_failed()] == ["again"]
    assert topic.watermarks(topic.failed_topic) == (2, 3)


async def test_a_handled_requeue_does_not_run_again_when_the_group_is_deleted(topic):
    async with topic.open() as transport:
        await transport.send_many(notes(3))
        await park(transport, 3)
        await transport.requeue_failed(["0-1", "0-2"])
        _, handled = await take(transport, 2)
        await transport.ack([handled])
    topic.admin("delete_consumer_groups", [topic.group])
    async with topic.open(auto_offset_reset="latest") as transport:
        assert (await transport.statistics()).ready == 1
        await transport.requeue_failed(["0-0"])
        assert numbers(await take(transport, 2)) == [1, 0]


async def test_a_message_stays_uncommitted_until_it_can_be_parked(topic, caplog):
    topic.create(topic.failed_topic, max_message_bytes=500)
    await topic.send(notes(2))
    seen = []
    async with (
        topic.working(lambda n: seen.append(n) if n else refuse(n)),
        topic.open() as operator,
    ):
        await until(lambda: "Could not park" in caplog.text)
        await assert_counts(operator, ready=1)
        assert (seen, topic.committed()) == ([1], 0)
        entry = ConfigEntry(
            "max.message.bytes", "99999", incremental_operation=AlterConfigOpType.SET
        )
        resource = ConfigResource("topic", topic.failed_topic, incremental_configs=[entry])
        topic.admin("incremental_alter_configs", [resource])
        await assert_counts(operator, failed=1)
    assert "raise max.message.bytes" in caplog.text
    assert "has a retention limit" in caplog.text


async def test_groups_share_a_named_failed_topic_and_keep_their_own_messages(topic):
    shared = {"failed_topic": f"{topic.topic}-dead"}
    await topic.send(notes(1))
    async with topic.open(**shared) as one, topic.open(group=f"{topic.group}2", **shared) as two:
        await park(one, 1)
        await park(two, 1)
        assert await two.requeue_failed(None) == 1
        await two.ack(again := await take(two, 1))
        assert numbers(again) == [0]
        await assert_counts(two)
        await one.send(Note(1))
        await one.ack(fresh := await take(one, 1))
        assert numbers(fresh) == [1]
        await assert_counts(one, failed=1)
    assert topic.watermarks(shared["failed_topic"]) == (0, 4)


async def test_a_requeued_message_is_not_lost_to_another_topic_of_the_same_group(topic, kafka):
    shared = {"failed_topic": f"{topic.topic}-dead", "group": topic.group}
    async with topic.open(**shared) as transport:
        await transport.send(Note(1))
        await park(transport, 1)
    async with topic.open(**shared) as operator, Kafka(kafka).open(**shared) as other:
        assert await operator.requeue_failed(None) == 1
        await other.get(1, 1)
        await assert_counts(operator, failed=1)
        [failed] = await operator.list_failed()
    assert numbers([failed]) == [1]
    assert "its own failed_topic" in failed.error


async def test_removal_trims_all_but_what_still_matters(topic):
    async with topic.open() as transport:
        await transport.send_many(notes(3))
        await park(transport, 3)
        assert await transport.remove_failed(["0-0"]) == 1
        assert topic.watermarks(topic.failed_topic) == (1, 4)
        assert await transport.requeue_failed(["0-1"]) == 1
        assert await transport.remove_failed(None) == 1
        assert topic.watermarks(topic.failed_topic) == (4, 6)
        assert numbers(await take(transport, 1)) == [1]


async def test_a_record_with_neither_key_nor_value_is_parked_and_requeued(topic):
    topic.create()
    producer = topic.producer()
    producer.produce(topic.topic, None, None, headers=[("a", None), ("a", b"\xff")])
    producer.flush()
    async with topic.open() as transport:
        await park(transport, 1)
        await transport.requeue_failed(None)
        [again] = await take(transport, 1)
    assert (again.body, again.key, again.headers) == (None, None, {"a": b"\xff"})


async def test_a_message_that_was_parked_without_an_id_is_known_by_its_first_place(topic):
    async with topic.open() as transport:
        await transport.prepare()
        producer = topic.producer()
        for id in ("0-7", "requeued-3"):
            note = {"version": 1, "kind": "parked", "topic": topic.topic, "group": topic.group}
            headers = {"X-Nexus-Failed": json.dumps({**note, "id": id})}
            producer.produce(topic.failed_topic, b"{}", headers=headers)
        producer.flush()
        failed = await transport.list_failed()
        await transport.requeue_failed(["0-7", "requeued-3"])
        again = await take(transport, 2)
    places = [f"{topic.topic}-0-7", f"{topic.failed_topic}-0-3"]
    assert [m.message_id for m in failed] == [d.message_id for d in again] == places


async def test_the_commands_show_retry_and_remove(topic, tmp_path):
    async with topic.open() as transport:
        await transport.publish([Outgoing(b"%d" % n, {"type": "Old"}) for n in range(3)])
        await park(transport, 2)
    with Project(tmp_path) as project:
        project.write("orders.py", f"import nexus_trio\nworker = nexus_trio.Worker({topic.dsn!r})")
        shown = json.loads(project.run("failed", "show", "orders:worker", "--format=json").stdout)
        assert [(m["id"], m["type"], m["body"]) for m in shown] == [
            ("0-0", "Old", "0"), ("0-1", "Old", "1"),
        ]  # fmt: skip
        assert "1 message" in project.run("failed", "retry", "orders:worker", "0-0").stdout
        assert (
            "1 message"
            in project.run("failed", "remove", "orders:worker", "--all", "--force").stdout
        )
        assert project.stats() == {"ready": 2, "delayed": 0, "in_flight": 0, "failed": 0}
