"""Keeping virtual time still while real work goes on in another thread."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import trio

_holds = trio.lowlevel.RunVar[tuple[int, float]]("clock_holds", default=(0, math.inf))


@contextmanager
def hold_the_clock() -> Iterator[None]:
    """Stop an autojumping `MockClock` from jumping. Does nothing on a real clock.

    To Trio, a task that waits for a thread looks idle, and the jump would trip every timeout.
    """
    clock: Any = trio.lowlevel.current_clock()
    if not hasattr(clock, "autojump_threshold"):
        yield
        return
    holds, threshold = _holds.get()
    _holds.set((holds + 1, threshold if holds else clock.autojump_threshold))
    clock.autojump_threshold = math.inf
    try:
        yield
    finally:
        holds, threshold = _holds.get()
        _holds.set((holds - 1, threshold))
        if holds == 1:
            clock.autojump_threshold = threshold
