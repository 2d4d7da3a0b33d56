"""Fair scheduling at a fraction of the price of a checkpoint for each message."""

import itertools
import time
from collections.abc import Callable

import trio

from .._bridge.clock import time_is_virtual

SLICE_SECONDS = 0.001


class Pacer:
    """Tells a task that never has to wait when to let the others run: at `now() >= ends`.

    A checkpoint costs ten times as much as moving a message. So the hot paths look for
    cancellation on every message, but yield only once their slice is over.
    """

    __slots__ = ("ends", "now")

    def __init__(self) -> None:
        self.now: Callable[[], float] = time.perf_counter
        if time_is_virtual():
            # A test must not depend on the machine's speed, so each message takes a microsecond.
            self.now = itertools.count(0, 1e-6).__next__
        self.begin_slice()

    def begin_slice(self) -> None:
        self.ends = self.now() + SLICE_SECONDS

    async def pause(self) -> None:
        self.begin_slice()  # or every task that runs meanwhile would pause too
        await trio.lowlevel.checkpoint()
        self.begin_slice()
