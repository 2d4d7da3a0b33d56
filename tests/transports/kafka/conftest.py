import time
from contextlib import asynccontextmanager

import pytest
import trio
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from nexus_trio import Endpoint, RetryPolicy, Worker
from tests.support.brokers import PATIENCE, Kafka, Note
from tests.support.kafka_wire import Wire, hide_topic_ids


class Topic(Kafka):
    """A fresh topic, with confluent-kafka as the independent observer."""

    def __init__(self, server):
        super().__init__(server)
        self.config = {"bootstrap.servers": server.address, "log_level": 0}

    def admin(self, method, *args):
        client = AdminClient(self.config)
        return [future.result(PATIENCE) for future in getattr(client, method)(*args).values()]

    def create(self, name=None, partitions=1, **config):
        config = {key.replace("_", "."): str(value) for key, value in config.items()}
        self.admin("create_topics", [NewTopic(name or self.topic, partitions, 1, config=config)])
        while not self._is_served(name or self.topic):
            time.sleep(0.02)

    def configuration(self, name):
        [found] = self.admin("describe_configs", [ConfigResource("topic", name)])
        return {key: entry.value for key, entry in found.items()}

    def partition_count(self):
        found = AdminClient(self.config).list_topics(self.topic, PATIENCE)
        return len(found.topics[self.topic].partitions)

    def _is_served(self, name):
        return name in AdminClient(self.config).list_topics(timeout=PATIENCE).topics

    def producer(self, **config):
        return Producer({**self.config, "enable.idempotence": True, **config})

    def ask(self, question):
        consumer = Consumer({**self.config, "group.id": self.group, "enable.auto.commit": False})
        try:
            return question(consumer)
        finally:
            consumer.close()

    def committed(self):
        [found] = self.ask(lambda c: c.committed([TopicPartition(self.topic, 0)], PATIENCE))
        return found.offset

    def commit_as_another_program(self, offset):
        place = TopicPartition(self.topic, 0, offset)
        self.ask(lambda consumer: consumer.commit(offsets=[place], asynchronous=False))

    def watermarks(self, name):
        return self.ask(lambda c: c.get_watermark_offsets(TopicPartition(name, 0), PATIENCE))

    def read(self, count, partitions=1):
        def read(consumer):
            consumer.assign([TopicPartition(self.topic, n, 0) for n in range(partitions)])
            return consumer.consume(count, PATIENCE)

        return self.ask(read)

    @asynccontextmanager
    async def working(self, handle, retry=None, **options):
        """A running `Worker` that calls `handle(number)`. Leaving the block stops it cleanly."""
        endpoint = Endpoint(self.dsn, options={**self.options(), **options})
        worker = Worker(endpoint, retry=retry or RetryPolicy(max_retries=1, delay=0.01))

        @worker.handler
        async def on_note(note: Note):
            if (waiting := handle(note.number)) is not None:
                await waiting

        async with trio.open_nursery() as nursery:
            running = await nursery.start(worker.run)
            yield running
            running.shutdown()

    async def send(self, messages, **options):
        async with self.open() as transport:
            await transport.send_many(messages, **options)


def no_news(connection, request, answer):
    """An edit for `Wire` that empties the answer to a fetch."""
    answer.topics = []


@pytest.fixture
def topic(kafka):
    return Topic(kafka)


@pytest.fixture
def wire(monkeypatch):
    return Wire(monkeypatch)


@pytest.fixture
def without_ids(monkeypatch):
    hide_topic_ids(monkeypatch)


@pytest.fixture(params=["ids", "no ids"])
def with_and_without_ids(request, monkeypatch, topic):
    if request.param == "no ids":
        hide_topic_ids(monkeypatch)
        options = {**topic.options(), "require_topic_id": False}
        topic.options = lambda: options
