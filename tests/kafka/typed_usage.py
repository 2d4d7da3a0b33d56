"""Never run: a test has strict mypy check it. An ignore that is not needed is an error."""

from typing import assert_type

from nexus_trio.kafka import (
    AIOKafkaConsumer,
    AIOKafkaProducer,
    ConsumerRebalanceListener,
    TopicPartition,
)
from nexus_trio.kafka.admin import AIOKafkaAdminClient, NewTopic
from nexus_trio.kafka.errors import KafkaError


class Listener(ConsumerRebalanceListener):
    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None: ...

    def on_partitions_assigned(self, assigned: list[TopicPartition]) -> None: ...


async def use() -> None:
    async with AIOKafkaConsumer("orders", group_id="billing") as consumer:
        consumer.subscribe(["orders"], listener=Listener())
        async for record in consumer:
            assert_type(record.offset, int)
        for tp, records in (await consumer.getmany(timeout_ms=10)).items():
            assert_type(await consumer.position(tp), int)
            await consumer.commit({tp: records[-1].offset + 1})
        consumer.seek("orders", 0)  # type: ignore[arg-type]
    async with AIOKafkaProducer(acks="all") as producer, producer.transaction():
        try:
            assert_type((await (await producer.send("orders", b"x"))).offset, int)
        except KafkaError as error:
            assert_type(error.retriable, bool)
    async with AIOKafkaAdminClient() as admin:
        await admin.create_topics([NewTopic("orders", 1, 1)])
        assert_type(await admin.list_topics(), list[str])
    AIOKafkaConsumer(group="billing")  # type: ignore[call-arg]
