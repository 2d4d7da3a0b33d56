"""Fair scheduling at a fraction of the price of a checkpoint for each message."""

import trio

SLICE_SECONDS = 0.001
# Virtual time stands still while a task computes, so the clock alone would never end a slice.
SLICE_MESSAGES = 1024


class Pacer:
    """Tells a task that never has to wait when to let the others run.

    A checkpoint costs ten times as much as moving a message. So the hot paths look for
    cancellation on every message, but yield only once their slice is over.
    """

    __slots__ = ("_ends", "_left", "_now")

    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time
        self.begin_slice()

    def begin_slice(self) -> None:
        self._ends = self._now() + SLICE_SECONDS
        self._left = SLICE_MESSAGES

    def slice_is_over(self) -> bool:
        self._left -= 1
        return self._left < 0 or self._now() >= self._ends

    async def pause(self) -> None:
        await trio.lowlevel.checkpoint()
        self.begin_slice()
