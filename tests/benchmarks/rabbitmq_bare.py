"""The least that a program on aiormq can do: prefetch, decode, and ack by the batch."""

import asyncio
import json

import aiormq

from .meter import Meter

PREFETCH = 500
ACK_EVERY = 100


def consume(address, queue):
    meter = Meter(exit_when_done=True)

    async def handle(message):
        json.loads(message.body)
        meter.tick()
        if meter.seen % ACK_EVERY == 0:
            await message.channel.basic_ack(message.delivery_tag, multiple=True)

    async def main():
        connection = await aiormq.connect(f"amqp://guest:guest@{address}/")
        channel = await connection.channel(publisher_confirms=False)
        await channel.basic_qos(prefetch_count=PREFETCH)
        await channel.basic_consume(queue, handle)
        await connection.closing

    asyncio.run(main())
