"""Loops that were left with a message in hand. Python does not tell an iterator that, or why.

If an exception is on its way, the supervisor fails the message with it. So a left loop is settled
here only once its task has ended without one.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from .cell import Cell
    from .loops import Loop


def notice_left(loop: Loop) -> None:
    if loop.task is not None and loop.cell.nursery is not None:
        with suppress(RuntimeError):  # the run is over, and its supervisor settles the loop
            loop.cell.nursery.start_soon(_settle, loop)


async def _settle(loop: Loop) -> None:
    await trio.lowlevel.checkpoint()  # likewise if the run is being cancelled
    if _task_has_ended(loop) and not _may_be_failing(loop):
        loop.abandon()
    loop.cell.continue_stopping()


def abandon_dead_loops(cell: Cell) -> None:
    for loop in list(cell.loops):
        if _task_has_ended(loop) and not _nursery_is_unwinding(loop):
            loop.abandon()


def _task_has_ended(loop: Loop) -> bool:
    task = loop.task
    return task is not None and inspect.getcoroutinestate(task.coro) == inspect.CORO_CLOSED


def _may_be_failing(loop: Loop) -> bool:
    """A task that raises cancels its nursery. Its message is then for the supervisor to fail."""
    nursery = loop.task and loop.task.parent_nursery
    return nursery is not None and nursery.cancel_scope.cancel_called


def _nursery_is_unwinding(loop: Loop) -> bool:
    nursery = loop.task and loop.task.parent_nursery
    return nursery is not None and _may_be_failing(loop) and bool(nursery.child_tasks)
