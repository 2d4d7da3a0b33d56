"""Two brokers, of which the second fails. `nox -s cluster` tries three, at full size."""

import asyncio
import random

import aiokafka
import pytest
import trio
from aiokafka.conn import AIOKafkaConnection
from confluent_kafka.admin import AdminClient, NewTopic

from nexus_trio import HealthState, TransportError
from nexus_trio.kafka._repairs import Consumer
from tests.conftest import running
from tests.support.brokers import PATIENCE, Note, assert_counts, notes, numbers, take
from tests.support.kafka_server import KafkaNodes
from tests.support.kafka_wire import FETCH, METADATA
from tests.support.processes import wait_until
from tests.support.workers import until
from tests.transports.kafka.conftest import Topic

OUT_OF_RANGE = 1


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    def two_nodes(folder):
        return KafkaNodes(folder, 2, 1, {})

    with running(two_nodes, tmp_path_factory) as nodes:
        create(Topic(nodes[0]), "__consumer_offsets", [[1]], {"cleanup.policy": "compact"})
        yield nodes


@pytest.fixture
def topic(nodes):
    """The first node keeps the groups, and so survives any test."""
    topic = Topic(nodes[0])
    topic.dsn = topic.dsn.replace(nodes[0].address, f"{nodes[1].address},{nodes[0].address}")
    yield topic
    nodes[1].thaw()
    wait_until(lambda: len(metadata(topic).brokers) == 2, "both brokers")


def metadata(topic):
    return AdminClient(topic.config).list_topics(timeout=PATIENCE)


def create(topic, name, replicas, config=None):
    new = NewTopic(name, len(replicas), replica_assignment=replicas, config=config or {})
    topic.admin("create_topics", [new])
    wait_until(lambda: name in metadata(topic).topics, "the topic")


def produce(topic, number, partition):
    producer = topic.producer()
    producer.produce(topic.topic, b'{"number": %d}' % number, partition=partition)
    assert not producer.flush(PATIENCE)


async def test_the_failed_topic_is_as_safe_as_the_source(topic):
    create(topic, topic.topic, [[1, 2]], {"min.insync.replicas": "2"})
    async with topic.open() as transport:
        await transport.prepare()
    wait_until(lambda: topic.failed_topic in metadata(topic).topics, "the failed topic")
    assert len(metadata(topic).topics[topic.failed_topic].partitions[0].replicas) == 2
    assert topic.configuration(topic.failed_topic)["min.insync.replicas"] == "2"


async def test_a_failed_topic_that_is_less_safe_is_pointed_out(topic, caplog):
    create(topic, topic.topic, [[1, 2]], {"min.insync.replicas": "2"})
    create(topic, topic.failed_topic, [[1, 2]])
    async with topic.open() as transport:
        await transport.prepare()
    assert "min.insync.replicas of 2 or more" in caplog.text


async def test_work_goes_on_and_workers_start_while_a_broker_is_frozen(topic, nodes, monkeypatch):
    create(topic, topic.topic, [[2, 1]])
    seen = []
    async with topic.working(seen.append), topic.open() as sender:
        await sender.send(Note(0))
        await assert_counts(sender)
        nodes[1].freeze()
        monkeypatch.setattr(random, "shuffle", lambda hosts: None)  # the frozen one comes first
        with trio.fail_after(30):
            async with topic.open() as newcomer:
                await newcomer.prepare()
            await sender.send(Note(1))
            await until(lambda: 1 in seen)
            await assert_counts(sender)
    assert seen == [0, 1]


async def test_a_partition_without_a_leader_is_reported_and_holds_up_no_other(topic, nodes, wire):
    create(topic, topic.topic, [[1], [2]])
    create(topic, topic.failed_topic, [[1]])
    produce(topic, 0, partition=0)
    produce(topic, 1, partition=1)
    nodes[1].freeze()
    await until(lambda: len(metadata(topic).brokers) == 1)
    seen, reason = [], f"partition 1 of {topic.topic} has no leader"
    async with topic.working(seen.append) as running, topic.open() as operator:
        with trio.fail_after(30):
            await until(lambda: seen == [0])
        await until(lambda: running.health().state is HealthState.BLOCKED)
        assert reason in running.health().reason

        began, before = trio.current_time(), wire.count(METADATA)
        with pytest.raises(TransportError, match=reason):
            await operator.statistics()
        # aiokafka would ask for the leader as fast as it can. The tests' pause is 20 ms.
        assert (wire.count(METADATA) - before) / (trio.current_time() - began) < 70

        nodes[1].thaw()
        await until(lambda: seen == [0, 1])
        await until(lambda: running.health().state is not HealthState.BLOCKED)


async def test_a_broker_that_only_we_cannot_reach_is_reported_and_holds_up_no_other(
    topic, nodes, monkeypatch
):
    create(topic, topic.topic, [[1], [2]])
    create(topic, topic.failed_topic, [[1]])
    produce(topic, 0, partition=0)
    produce(topic, 1, partition=1)
    connect, seen = AIOKafkaConnection.connect, []

    async def through_a_firewall(connection):
        if connection.port == nodes[1].port:
            raise ConnectionRefusedError
        return await connect(connection)

    monkeypatch.setattr(AIOKafkaConnection, "connect", through_a_firewall)
    async with topic.working(seen.append) as running:
        await until(lambda: seen == [0] and running.health().state is HealthState.BLOCKED)
        assert f"partition 1 of {topic.topic} has no leader that answers" in running.health().reason
        monkeypatch.undo()
        await until(lambda: seen == [0, 1])


class LaggingFollower:
    """At offset 3, the leader sends a reader to the follower, which has not got that far."""

    def __init__(self, topic, nodes, wire):
        self._topic, (self._leader, self._follower) = topic.topic, nodes
        self.has_refused = False
        wire.edits[FETCH] = self._edit

    def _edit(self, connection, request, answer):
        [(_, offset, _)] = dict(request.topics).get(self._topic, [(0, 0, 0)])
        if offset == 3 and not self.has_refused:
            partitions = dict(answer.topics)[self._topic]
            number, code, *marks, _, _ = partitions[0]
            if connection.port == self._leader.port:
                partitions[0] = (number, code, *marks, self._follower.id, b"")
            else:
                partitions[0] = (number, OUT_OF_RANGE, *marks, -1, b"")
                self.has_refused = True


async def test_a_follower_that_lags_causes_no_rewind(topic, nodes, wire):
    create(topic, topic.topic, [[1, 2]])
    create(topic, topic.failed_topic, [[2]])
    follower = LaggingFollower(topic, nodes, wire)
    await topic.send(notes(3))
    async with topic.open(client_rack="near") as transport:
        await transport.ack(await take(transport, 3))
        await until(lambda: follower.has_refused)
        await transport.send(Note(3))
        assert numbers(await take(transport, 1)) == [3]


@pytest.mark.parametrize(("kind", "offset"), [(Consumer, 3), (aiokafka.AIOKafkaConsumer, 0)])
def test_only_plain_aiokafka_believes_a_follower_that_lags(topic, nodes, wire, kind, offset):
    create(topic, topic.topic, [[1, 2]])
    follower = LaggingFollower(topic, nodes, wire)
    trio.run(topic.send, notes(3))

    async def main():
        options = {"client_rack": "near", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
        async with kind(topic.topic, bootstrap_servers=nodes[0].address, **options) as consumer:
            for _ in range(3):
                await consumer.getone()
            following = asyncio.create_task(consumer.getone())
            while not follower.has_refused:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(produce, topic, 3, 0)
            return (await following).offset

    assert asyncio.run(main()) == offset
