"""Timeouts for many calls, with no cancel scope or timer for each."""

import math
from collections.abc import Callable

import trio

from ..actors.wakeup import Wakeup


class HandlerTimeoutError(TimeoutError):
    """A handler took longer than its `timeout`. The traceback shows where it was waiting."""


class Slot:
    """One task's calls. Its cancel scope goes around its whole loop, and is replaced if used."""

    __slots__ = ("deadline", "in_thread", "scope")

    def __init__(self) -> None:
        #: When the running call is overdue. Setting a float is all that a call pays.
        self.deadline = math.inf
        #: Whether the call is in a thread, where cancelling does not reach it.
        self.in_thread = False
        self.scope = trio.CancelScope()


class Timekeeper:
    """Sleeps until the earliest deadline that it saw. Later calls can only have later ones."""

    def __init__(self, on_overdue: Callable[[Slot], None]) -> None:
        self.slots: list[Slot] = []
        #: It has no timer while no call runs, so the next call must `wake` it.
        self.dormant = True
        self._on_overdue = on_overdue
        self._wakeup = Wakeup()
        self._first_deadline = math.inf

    def wake(self, deadline: float) -> None:
        self.dormant = False
        self._first_deadline = deadline
        self._wakeup.set()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            earliest = self._first_deadline
            while earliest < math.inf:
                await trio.sleep_until(earliest)
                earliest = self._cancel_overdue(trio.current_time())
            self.dormant = self._first_deadline < math.inf  # with no timeout, never wake again

    def _cancel_overdue(self, now: float) -> float:
        """Returns the next deadline."""
        for slot in self.slots:
            if slot.deadline <= now and not slot.scope.cancel_called:
                slot.scope.cancel()
                self._on_overdue(slot)
        return min((slot.deadline for slot in self.slots if slot.deadline > now), default=math.inf)
