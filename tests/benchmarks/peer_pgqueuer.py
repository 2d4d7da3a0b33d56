"""PgQueuer on asyncpg and uvloop, with large batches."""

import json

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from .meter import Meter, order


def consume(url, batch_size=500):
    async def main():
        meter, db = Meter(exit_when_done=True), await asyncpg.connect(url)
        queries = Queries(AsyncpgDriver(db))
        await queries.install()
        bodies = [json.dumps(order(number)).encode() for number in range(meter.count)]
        await queries.enqueue(["order"] * len(bodies), bodies, [0] * len(bodies))
        await db.execute("ANALYZE")
        manager = QueueManager(queries)

        @manager.entrypoint("order")
        async def count(job):
            json.loads(job.payload)
            meter.tick()

        await manager.run(batch_size=batch_size)

    uvloop.run(main())
