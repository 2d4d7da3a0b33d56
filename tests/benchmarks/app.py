"""Our contender: a worker on default settings whose handler only counts."""

import os
import time

import attrs
import trio

from nexus_trio import Worker

from .meter import Meter, Stopwatch, Tenths, report


@attrs.frozen
class OrderPlaced:
    order_id: int
    note: str


meter, stopwatch, tenths = Meter(), Stopwatch(), Tenths()


async def count(order: OrderPlaced) -> None:
    meter.tick()


async def await_once(order: OrderPlaced) -> None:
    await trio.lowlevel.checkpoint()
    meter.tick()


async def time_arrival(order: OrderPlaced) -> None:
    stopwatch.arrived(order.note)


async def time_tenths(order: OrderPlaced) -> None:
    tenths.tick()


async def time_start(order: OrderPlaced) -> None:
    report(seconds=time.monotonic() - float(os.environ["BENCH_STARTED"]))


worker = Worker(os.environ["BENCH_DSN"])
worker.handler(concurrency=int(os.environ.get("BENCH_CONCURRENCY", "1")))(
    globals()[os.environ.get("BENCH_HANDLER", "count")]
)
