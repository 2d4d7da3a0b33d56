"""Our contender for work like users'. All but its concurrency is on default settings."""

import os

import trio

from nexus_trio import Endpoint, HandlerContext, Worker

from .app import OrderPlaced
from .meter import WAIT, Meter, fail_one_in_ten

meter = Meter(exit_when_done=True)


async def wait(order: OrderPlaced) -> None:
    await trio.sleep(WAIT)
    meter.tick()


def plain(order: OrderPlaced) -> None:
    meter.tick_in_thread()


async def send_on(order: OrderPlaced, ctx: HandlerContext) -> None:
    await ctx.send(order, to="onward")
    meter.tick()


async def fail_some(order: OrderPlaced) -> None:
    fail_one_in_ten()
    meter.tick()


onward = Endpoint(os.environ["BENCH_ONWARD"], consume=False)
worker = Worker({"default": os.environ["BENCH_DSN"], "onward": onward})
worker.handler(concurrency=int(os.environ["BENCH_CONCURRENCY"]))(
    globals()[os.environ["BENCH_WORK"]]
)
