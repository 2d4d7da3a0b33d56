"""Making threads repeatable in a simulation: each runs only while nothing else can."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from .clock import hold_the_clock

#: Set by a simulation: the lock that threads share, and how to wait until all tasks are blocked.
turns = trio.lowlevel.RunVar[tuple[trio.Lock, Callable[[], Awaitable[None]]] | None](
    "turns", default=None
)


@asynccontextmanager
async def thread_turn() -> AsyncIterator[None]:
    """Goes around a call to a thread. Virtual time stands still meanwhile."""
    with hold_the_clock():
        if (taken := turns.get()) is None:
            yield
            return
        async with taken[0]:
            await let_tasks_finish()
            yield


async def let_tasks_finish() -> None:
    """Call this before a thread goes on."""
    if (taken := turns.get()) is not None:
        await taken[1]()
