"""The public API as a typed program uses it. It is never run: `mypy` checks it.

Strict mypy reports an ignore that is not needed, so each one asserts an error.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import assert_type

import attrs
import trio

from nexus_trio import (
    ActorContext,
    Endpoint,
    Envelope,
    HandlerContext,
    LifecycleThresholds,
    RetryPolicy,
    Worker,
    WorkerHandle,
)


@attrs.frozen
class Order:
    id: int


@attrs.frozen
class Refund:
    id: int


@asynccontextmanager
async def lifespan() -> AsyncIterator[str]:
    yield "pool"


@contextmanager
def sync_lifespan() -> Iterator[str]:
    yield "pool"


endpoints = {"in": "memory://", "out": "memory://"}
Worker(endpoints, lifespan=sync_lifespan)
worker = Worker(
    {"default": "memory://", "out": Endpoint("memory://", default=Order, consume=False)},
    lifespan=lifespan,
)


@worker.handler(concurrency=8, key=lambda order: order.id, retry=RetryPolicy(), rate_limit=5)
async def ship(order: Order, ctx: HandlerContext[str]) -> None:
    assert_type(ctx.state, str)
    assert_type(ctx.attempt, int)
    assert_type(ctx.envelope, Envelope)
    await ctx.send(Refund(order.id), to="out", key=order.id, delay=1)


@worker.handler
def save(batch: list[Order | Refund], ctx: HandlerContext) -> None:
    ctx.send(batch[0])


@worker.actor(Refund)
async def ledger(ctx: ActorContext[Refund]) -> None:
    async for refund in ctx:
        assert_type(refund, Refund)


async def main(ctx: HandlerContext[str]) -> None:
    await ship(Refund(1), ctx)  # type: ignore[arg-type]
    worker.handler(concurrency="8")  # type: ignore[call-overload]
    assert_type(await worker.run(thresholds=LifecycleThresholds(message_limit=1)), str)
    async with worker.connect("out") as transport:
        await transport.send(Order(1))
    async with trio.open_nursery() as nursery:
        handle: WorkerHandle = await nursery.start(worker.run)
        await handle.send(Order(1), to="out")
        handle.shutdown(5)
        assert_type(await handle.wait_stopping(), str)
