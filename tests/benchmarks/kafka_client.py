"""Our Kafka client against aiokafka on asyncio. Both run the very same functions."""

import asyncio
import importlib
import tempfile
import uuid
from pathlib import Path

import trio

from tests.support.kafka_server import KafkaServer

from .harness import Comparison, Contender, Goal
from .meter import Meter

COUNT = 100_000
PACKAGES = {"nexus-trio": "nexus_trio.kafka", "aiokafka": "aiokafka"}


async def send(kafka, address, topic, meter):
    value = bytes(200)
    async with kafka.AIOKafkaProducer(bootstrap_servers=address, acks=1) as producer:
        await producer.send_and_wait(topic, value)
        meter.tick()
        for _ in range(meter.count - 1):
            await producer.send(topic, value)
        await producer.flush()
        meter.tick(meter.count - 1)


def reader(kafka, address, topic):
    return kafka.AIOKafkaConsumer(
        topic, bootstrap_servers=address, group_id=uuid.uuid4().hex, auto_offset_reset="earliest"
    )


async def getmany(kafka, address, topic, meter):
    async with reader(kafka, address, topic) as consumer:
        while not meter.done:
            for records in (await consumer.getmany(timeout_ms=1000, max_records=500)).values():
                meter.tick(len(records))


async def iterate(kafka, address, topic, meter):
    async with reader(kafka, address, topic) as consumer:
        async for _ in consumer:
            meter.tick()
            if meter.done:
                break


WORK = {"send": send, "getmany": getmany, "async for": iterate}


def measure(package, work, address, topic):
    arguments = importlib.import_module(package), address, topic, Meter()
    if package == "aiokafka":
        asyncio.run(WORK[work](*arguments))
    else:
        trio.run(WORK[work], *arguments)


def comparison(address):
    topic = uuid.uuid4().hex  # The sends come first, and fill it for the readers.

    def contender(name, work):
        arguments = "kafka_client:measure", PACKAGES[name], work, address, topic
        return Contender(f"{name} {work}", COUNT, lambda trial: trial.call(*arguments))

    contenders = [contender(name, work) for work in WORK for name in PACKAGES]
    goals = [Goal(f"nexus-trio {work}", f"aiokafka {work}", 0.5) for work in WORK]
    return Comparison("Kafka client", contenders, goals)


def comparisons():
    with (
        tempfile.TemporaryDirectory() as folder,
        KafkaServer(Path(folder), tuned_for_tests=False) as server,
    ):
        yield comparison(server.address)
