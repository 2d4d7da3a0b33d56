"""Each asyncio library as a lifespan, whose state is `wait(seconds)`: a call to a real server.

Every pool has two connections, so that a few which are not given back stop all later calls.
"""

import os
from contextlib import asynccontextmanager

import attrs


@attrs.frozen
class Call:
    seconds: float


@attrs.frozen
class HurriedCall:
    seconds: float


@asynccontextmanager
async def asyncpg():
    import asyncpg

    async def wait(seconds):
        async with pool.acquire() as connection, connection.transaction():
            return await connection.fetchval("SELECT 'done' FROM pg_sleep($1)", seconds)

    async with asyncpg.create_pool(os.environ["POSTGRESQL"], min_size=1, max_size=2) as pool:
        yield wait


@asynccontextmanager
async def sqlalchemy():
    from sqlalchemy import func, literal, select
    from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

    async def wait(seconds):
        async with async_sessionmaker(engine).begin() as session:
            return await session.scalar(select(literal("done"), func.pg_sleep(seconds)))

    url = os.environ["POSTGRESQL"].replace("://", "+asyncpg://")
    engine = create_async_engine(url, pool_size=2, max_overflow=0)
    try:
        yield wait
    finally:
        await engine.dispose()


@asynccontextmanager
async def psycopg():
    from psycopg_pool import AsyncConnectionPool

    async def wait(seconds):
        async with pool.connection() as connection:
            cursor = await connection.execute("SELECT 'done' FROM pg_sleep(%s)", [seconds])
            return (await cursor.fetchone())[0]

    url = os.environ["POSTGRESQL"]
    async with AsyncConnectionPool(url, min_size=1, max_size=2, open=False) as pool:
        yield wait


@asynccontextmanager
async def redis():
    from redis.asyncio import BlockingConnectionPool, Redis

    async def wait(seconds):
        if seconds:
            await client.blpop("nothing", seconds)
        return await client.echo("done")

    pool = BlockingConnectionPool.from_url(
        os.environ["REDIS"], max_connections=2, decode_responses=True, socket_timeout=None
    )
    async with Redis.from_pool(pool) as client:
        yield wait


@asynccontextmanager
async def aiohttp():
    import aiohttp

    async def wait(seconds):
        async with session.get(f"/{seconds}") as response:
            return await response.text()

    connector = aiohttp.TCPConnector(limit=2)
    async with aiohttp.ClientSession(os.environ["HTTP"], connector=connector) as session:
        yield wait


@asynccontextmanager
async def httpx():
    import httpx

    async def wait(seconds):
        return (await client.get(f"/{seconds}")).text

    limits = httpx.Limits(max_connections=2)
    async with httpx.AsyncClient(
        base_url=os.environ["HTTP"], limits=limits, timeout=None, trust_env=False
    ) as client:
        yield wait


LIBRARIES = [asyncpg, sqlalchemy, psycopg, redis, aiohttp, httpx]
