"""Feeding a `Worker` on `memory://`, and looking at what it left behind."""

import asyncio
from contextlib import asynccontextmanager, suppress

import anyio
import attrs
import trio


async def send(worker, messages, to=None, **options):
    async with worker.connect(to) as transport:
        await transport.send_many(messages, **options)


async def left(worker, name=None):
    """The queue's statistics that are not zero."""
    async with worker.connect(name) as transport:
        return {kind: n for kind, n in attrs.asdict(await transport.statistics()).items() if n}


async def parked(worker, name=None):
    async with worker.connect(name) as transport:
        return await transport.list_failed()


async def until(condition, seconds=60):
    with trio.fail_after(seconds):
        while not condition():
            await trio.sleep(0.01)


async def drain(worker, **options):
    with trio.fail_after(100_000):
        return await worker.run(until_empty=True, **options)


@asynccontextmanager
async def started(worker, **options):
    async with trio.open_nursery() as nursery:
        handle = await nursery.start(
            lambda task_status: worker.run(task_status=task_status, **options)
        )
        yield handle
        handle.shutdown()


async def sleep_through_cancellation(seconds):
    """On either loop."""
    ends = anyio.current_time() + seconds
    with anyio.CancelScope(shield=True):
        while anyio.current_time() < ends:
            with suppress(asyncio.CancelledError):
                await anyio.sleep_until(ends)
