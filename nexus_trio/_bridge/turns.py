"""Making threads repeatable in a simulation: each runs only while nothing else can."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from .clock import hold_the_clock, let_the_clock_go
from .postbox import postbox_of_trio

#: Set by a simulation: the lock that threads share, and how to wait until all tasks are blocked.
turns = trio.lowlevel.RunVar[tuple[trio.Lock, Callable[[], Awaitable[None]]] | None](
    "turns", default=None
)


@asynccontextmanager
async def thread_turn() -> AsyncIterator[None]:
    """Goes around a call to a thread. Virtual time stands still meanwhile.

    In a simulation, what the thread posts to Trio is delivered when its turn is over.
    """
    with hold_the_clock():
        if (taken := turns.get()) is None:
            yield
            return
        async with taken[0]:
            await let_tasks_finish()
            postbox_of_trio().hold()
            try:
                yield
            finally:
                postbox_of_trio().deliver()


@asynccontextmanager
async def out_of_turn() -> AsyncIterator[None]:
    """Inside a turn, for while its thread waits for Trio: time passes, and other threads run."""
    if (taken := turns.get()) is not None:
        taken[0].release()
        postbox_of_trio().deliver()
    try:
        with let_the_clock_go():
            yield
    finally:
        if taken is not None:
            with trio.CancelScope(shield=True):
                await taken[0].acquire()
                await let_tasks_finish()
            postbox_of_trio().hold()


async def let_tasks_finish() -> None:
    """Call this before a thread goes on."""
    if (taken := turns.get()) is not None:
        await taken[1]()
