"""The ceiling: asyncpg with no worker around it. It leases, decodes and deletes."""

import asyncio

import asyncpg
import msgspec

from .meter import Meter, order

LEASE = """
    UPDATE jobs SET leased_until = now() + interval '30 seconds' WHERE id = ANY (ARRAY(
        SELECT id FROM jobs WHERE leased_until IS NULL ORDER BY id LIMIT 500 FOR UPDATE SKIP LOCKED
    )) RETURNING id, body"""


def consume(url):
    async def main():
        meter, db = Meter(), await asyncpg.connect(url)
        await db.execute(
            "CREATE TABLE jobs (id bigserial PRIMARY KEY, leased_until timestamptz, body bytea)"
        )
        bodies = [(msgspec.json.encode(order(number)),) for number in range(meter.count)]
        await db.copy_records_to_table("jobs", columns=["body"], records=bodies)
        await db.execute("ANALYZE jobs")
        while not meter.done:
            rows = await db.fetch(LEASE)
            for _, body in rows:
                msgspec.json.decode(body)
                meter.tick()
            await db.execute("DELETE FROM jobs WHERE id = ANY ($1)", [id for id, _ in rows])
        await db.close()

    asyncio.run(main())
