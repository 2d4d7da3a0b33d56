"""Our contender with `loop="asyncio"`, and the same queries with no worker."""

import asyncio
import os

import asyncpg

from nexus_trio import HandlerContext, Worker

from .app import OrderPlaced
from .meter import Meter

CONCURRENCY = int(os.environ.get("BENCH_CONCURRENCY", "1"))
DATABASE = os.environ.get("BENCH_DATABASE")
meter = Meter()


def open_pool():
    return asyncpg.create_pool(DATABASE, min_size=CONCURRENCY, max_size=CONCURRENCY)


async def look_up(pool, order_id):
    await pool.fetchval("SELECT $1::int", order_id)
    meter.tick()


async def count(order: OrderPlaced) -> None:
    meter.tick()


async def query(order: OrderPlaced, ctx: HandlerContext) -> None:
    await look_up(ctx.state, order.order_id)


worker = Worker(os.environ["BENCH_DSN"], loop="asyncio", lifespan=open_pool if DATABASE else None)
worker.handler(concurrency=CONCURRENCY)(query if DATABASE else count)


def without_a_worker():
    async def keep_querying(pool, numbers):
        for number in numbers:
            await look_up(pool, number)

    async def main():
        numbers = iter(range(meter.count))
        async with open_pool() as pool, asyncio.TaskGroup() as tasks:
            for _ in range(CONCURRENCY):
                tasks.create_task(keep_querying(pool, numbers))

    asyncio.run(main())
