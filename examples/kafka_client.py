"""Write three records and read them back: python examples/kafka_client.py [HOST:PORT]"""

import sys
import uuid

import trio

from nexus_trio.kafka import AIOKafkaConsumer, AIOKafkaProducer


async def main(address: str = "localhost:9092") -> None:
    topic = f"greetings-{uuid.uuid4().hex}"
    async with AIOKafkaProducer(bootstrap_servers=address, enable_idempotence=True) as producer:
        deliveries = [await producer.send(topic, word) for word in (b"one", b"two", b"three")]
        for delivery in deliveries:
            print("written at offset", (await delivery).offset)

    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=address,
        group_id="greeter",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
    ) as consumer:
        for _ in deliveries:
            print("read", (await consumer.getone()).value)
        await consumer.commit()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
