"""procrastinate, which takes one job at a time for each of its slots."""

import asyncio

from procrastinate import App, PsycopgConnector

from .meter import Meter, order


def consume(url, concurrency=10):
    meter, app = Meter(exit_when_done=True), App(connector=PsycopgConnector(conninfo=url))

    @app.task(name="order")
    async def count(order):
        meter.tick()

    async def main():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            await count.batch_defer_async(*({"order": order(n)} for n in range(meter.count)))
            await app.connector.execute_query_async("ANALYZE")
            await app.run_worker_async(concurrency=concurrency, delete_jobs="always")

    asyncio.run(main())
