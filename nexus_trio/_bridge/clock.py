"""Keeping virtual time still while real work goes on in another thread."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import trio

#: The real seconds for which virtual time waits for a socket or a thread that says nothing.
PATIENCE_SECONDS = 5

_holds = trio.lowlevel.RunVar[tuple[int, float]]("clock_holds", default=(0, math.inf))


def time_is_virtual() -> bool:
    return hasattr(trio.lowlevel.current_clock(), "autojump_threshold")


def hold_the_clock() -> AbstractContextManager[None]:
    """Stop an autojumping `MockClock` from jumping. Does nothing on a real clock.

    To Trio, a task that waits for a thread looks idle, and the jump would trip every timeout.
    """
    return _with_holds(+1)


def let_the_clock_go() -> AbstractContextManager[None]:
    """Inside a hold, for while its thread waits for Trio in turn."""
    return _with_holds(-1)


@contextmanager
def _with_holds(change: int) -> Iterator[None]:
    _add_holds(change)
    try:
        yield
    finally:
        _add_holds(-change)


def _add_holds(change: int) -> None:
    if time_is_virtual():
        clock: Any = trio.lowlevel.current_clock()
        holds, threshold = _holds.get()
        threshold = threshold if holds else clock.autojump_threshold
        _holds.set((holds + change, threshold))
        clock.autojump_threshold = math.inf if holds + change else threshold
