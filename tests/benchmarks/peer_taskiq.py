"""taskiq on Redis Streams, its at-least-once broker, with no results, validation or logging."""

import asyncio
import logging

import uvloop
from taskiq import SimpleRetryMiddleware
from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker

from .meter import WAIT, Meter, fail_one_in_ten, order

meter = Meter(exit_when_done=True)


async def count(order):
    meter.tick()


async def await_once(order):
    await asyncio.sleep(0)
    meter.tick()


async def wait(order):
    await asyncio.sleep(WAIT)
    meter.tick()


def plain(order):
    meter.tick_in_thread()


async def fail_some(order):
    fail_one_in_ten()
    meter.tick()


def connect(port, stream, handler):
    async def send_on(order):
        await task.kicker().with_labels(queue_name="onward").kiq(order)
        meter.tick()

    broker = RedisStreamBroker(
        f"redis://127.0.0.1:{port}", queue_name=stream, consumer_id="0", xread_count=500,
        max_connection_pool_size=1000,
    )  # fmt: skip
    if handler == "fail_some":  # this broker has no delays, so a retry goes to the queue's end
        broker.add_middlewares(SimpleRetryMiddleware(default_retry_label=True))
    function = send_on if handler == "send_on" else globals()[handler]
    task = broker.register_task(function, task_name="order")
    return broker, task


def fill_redis(port, stream):
    async def main():
        broker, task = connect(port, stream, "count")
        await broker.startup()
        for number in range(meter.count):
            await task.kiq(order(number))
        await broker.shutdown()

    uvloop.run(main())


def redis(port, stream, handler, concurrency=100):
    async def main():
        broker, _ = connect(port, stream, handler)
        receiver = Receiver(
            broker, validate_params=False, max_async_tasks=concurrency, max_prefetch=100,
            ack_type=AcknowledgeType.WHEN_EXECUTED,
        )  # fmt: skip
        await receiver.listen(asyncio.Event())

    logging.disable()
    uvloop.run(main())
