"""FastStream, acking after handling, on uvloop, with logging and validation off."""

import asyncio
import json

import uvloop
from faststream import AckPolicy, FastStream

from .meter import WAIT, Meter, Stopwatch, order

meter, stopwatch = Meter(exit_when_done=True), Stopwatch()


async def count(order):
    meter.tick()


async def count_batch(orders):
    meter.tick(len(orders))


async def await_once(order):
    await asyncio.sleep(0)
    meter.tick()


async def wait(order):
    await asyncio.sleep(WAIT)
    meter.tick()


def plain(order):
    meter.tick_in_thread()


async def time_arrival(order):
    stopwatch.arrived(order["note"])


def kafka(address, topic, handler):
    from faststream.kafka import KafkaBroker

    broker = KafkaBroker(address, logger=None, apply_types=False)
    broker.subscriber(
        topic, group_id="bench", auto_offset_reset="earliest", ack_policy=AckPolicy.ACK,
        **({"batch": True, "max_records": 500} if handler == "count_batch" else {}),
    )(globals()[handler])  # fmt: skip
    uvloop.run(FastStream(broker, logger=None).run())


def fill_redis(port, stream):
    from redis import Redis

    pipeline = Redis("127.0.0.1", port).pipeline(transaction=False)
    pipeline.xgroup_create(stream, "bench", "0", mkstream=True)
    for number in range(meter.count):
        pipeline.xadd(stream, {"__data__": wrap(order(number))})
    pipeline.execute()


def wrap(order):
    """What its own producer writes."""
    from faststream.redis.parser import BinaryMessageFormatV1

    headers = {"content-type": "application/json", "correlation_id": "bench"}
    encoding = BinaryMessageFormatV1.encode(
        message=json.dumps(order).encode(), reply_to=None, headers=headers, correlation_id="bench"
    )
    try:
        encoding.send(None)  # it never waits, and starting a loop would count as its latency
    except StopIteration as done:
        return done.value


def redis(port, stream, handler, concurrency=1):
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(
        f"redis://127.0.0.1:{port}", max_connections=1000, logger=None, apply_types=False
    )
    source = StreamSub(
        stream, group="bench", consumer="one", batch=handler == "count_batch", max_records=500
    )

    async def send_on(order):
        await broker.publish(order, stream="onward")
        meter.tick()

    subscribe = broker.subscriber(stream=source, ack_policy=AckPolicy.ACK, max_workers=concurrency)
    subscribe(send_on if handler == "send_on" else globals()[handler])
    uvloop.run(FastStream(broker, logger=None).run())
