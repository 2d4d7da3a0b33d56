"""FastStream, acking after handling, with logging off and no validation beyond JSON."""

import asyncio

from faststream import AckPolicy, FastStream

from .meter import Meter

meter = Meter(exit_when_done=True)


async def one(order: dict):
    meter.tick()


async def many(orders: list):
    meter.tick(len(orders))


def kafka(address, topic, batch):
    from faststream.kafka import KafkaBroker

    broker = KafkaBroker(address, logger=None, apply_types=False)
    broker.subscriber(
        topic, group_id="bench", auto_offset_reset="earliest", ack_policy=AckPolicy.ACK,
        **({"batch": True, "max_records": 500} if batch else {}),
    )(many if batch else one)  # fmt: skip
    asyncio.run(FastStream(broker, logger=None).run())
