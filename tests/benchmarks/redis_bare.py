"""The ceiling: redis.asyncio with no worker around it. It reads, decodes, acks and deletes."""

import asyncio

import msgspec
from redis.asyncio import Redis

from .meter import Meter


def consume(port, stream, group):
    async def main():
        meter = Meter()
        async with Redis(host="127.0.0.1", port=port, protocol=2) as client:
            while not meter.done:
                [(_, entries)] = await client.xreadgroup(group, "bare", {stream: ">"}, count=500)
                for _, fields in entries:
                    msgspec.json.decode(msgspec.json.decode(fields[b"message"])["body"])
                    meter.tick()
                ids = [id for id, _ in entries]
                await client.pipeline(False).xack(stream, group, *ids).xdel(stream, *ids).execute()

    asyncio.run(main())
