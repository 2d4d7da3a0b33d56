"""Our contender: a worker on default settings whose handler only counts."""

import os

import attrs

from nexus_trio import Worker

from .meter import Meter


@attrs.frozen
class OrderPlaced:
    order_id: int
    note: str


worker = Worker(os.environ["BENCH_DSN"])
meter = Meter()


@worker.handler(concurrency=int(os.environ.get("BENCH_CONCURRENCY", "1")))
async def count(order: OrderPlaced) -> None:
    meter.tick()
