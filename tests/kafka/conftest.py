import signal
import uuid
from contextlib import contextmanager

import pytest
import trio

from nexus_trio.kafka import AIOKafkaAdminClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from nexus_trio.kafka.admin import NewTopic


class Topic:
    """A new topic of two partitions, and a group of the same name."""

    def __init__(self, server):
        self.server = server
        self.name = f"client-{uuid.uuid4().hex}"
        self.first, self.second = TopicPartition(self.name, 0), TopicPartition(self.name, 1)

    def admin(self):
        return AIOKafkaAdminClient(bootstrap_servers=self.server.address)

    def producer(self, **options):
        return AIOKafkaProducer(bootstrap_servers=self.server.address, **options)

    def consumer(self, listener=None, **options):
        options = {
            "group_id": self.name,
            "auto_offset_reset": "earliest",
            "heartbeat_interval_ms": 100,
            "fetch_max_wait_ms": 50,
            **options,
        }
        consumer = AIOKafkaConsumer(bootstrap_servers=self.server.address, **options)
        consumer.subscribe([self.name], listener=listener)
        return consumer

    async def fill(self, count, partition=0):
        async with self.producer(enable_idempotence=True) as producer:
            for number in range(count):
                await producer.send(self.name, b"%d" % number, partition=partition)

    async def committed(self):
        async with self.admin() as admin:
            offsets = await admin.list_consumer_group_offsets(self.name)
        return {tp.partition: at.offset for tp, at in offsets.items() if at.offset > 0}

    async def read(self, count, **options):
        async with self.consumer(group_id=None, **options) as consumer:
            with trio.fail_after(30):
                return [(await consumer.getone()).value for _ in range(count)]

    @contextmanager
    def frozen(self):
        self.server.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.signal(signal.SIGCONT)


@pytest.fixture
async def topic(kafka):
    topic = Topic(kafka)
    async with topic.admin() as admin:
        await admin.create_topics([NewTopic(topic.name, 2, 1)])
    async with topic.consumer(group_id=None, retry_backoff_ms=10) as consumer:
        await consumer.end_offsets([topic.first, topic.second])  # waits for the leaders
    return topic
