"""taskiq on Redis Streams, its at-least-once broker, with no results and no validation."""

import asyncio

from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker

from .meter import Meter, order

meter = Meter(exit_when_done=True)


async def count(order):
    meter.tick()


async def await_once(order):
    await asyncio.sleep(0)
    meter.tick()


def connect(port, stream, handler):
    broker = RedisStreamBroker(
        f"redis://127.0.0.1:{port}", queue_name=stream, consumer_id="0", xread_count=500
    )
    return broker, broker.register_task(globals()[handler], task_name="order")


def fill_redis(port, stream):
    async def main():
        broker, task = connect(port, stream, "count")
        await broker.startup()
        for number in range(meter.count):
            await task.kiq(order(number))
        await broker.shutdown()

    asyncio.run(main())


def redis(port, stream, handler):
    async def main():
        broker, _ = connect(port, stream, handler)
        receiver = Receiver(
            broker, validate_params=False, max_async_tasks=100, max_prefetch=100,
            ack_type=AcknowledgeType.WHEN_EXECUTED,
        )  # fmt: skip
        await receiver.listen(asyncio.Event())

    asyncio.run(main())
