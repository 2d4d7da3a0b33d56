"""Timeouts for many calls, with no cancel scope or timer for each."""

import math
from collections.abc import Callable

import trio

from .._bridge.hosted import Call
from .._util.wakeup import Wakeup
from ..messenger.envelope import Envelope

#: A call that is still running this long after it was cancelled is stuck.
STUCK_SECONDS = 5


class HandlerTimeoutError(TimeoutError):
    """A handler took longer than its `timeout`. The traceback shows where it was waiting."""


class Slot:
    """One task's calls. Its cancel scope goes around its whole loop, and is replaced if used."""

    __slots__ = (
        "began",
        "deadline",
        "envelopes",
        "handler",
        "in_thread",
        "scope",
        "stuck",
        "task",
        "thread",
        "waits_its_turn",
    )

    def __init__(self, handler: str) -> None:
        self.handler = handler
        #: When the running call is overdue. Setting a float is all that a call pays.
        self.deadline = math.inf
        #: When it began. Both are infinite between calls.
        self.began = math.inf
        #: Of the running call, during a trip. The task has those of the whole trip in hand.
        self.envelopes: list[Envelope] = []
        #: Whether the call is in a thread, where cancelling does not reach it, and in which.
        self.in_thread = False
        self.thread: int | None = None
        self.waits_its_turn = False
        self.scope = trio.CancelScope()
        self.task = trio.lowlevel.current_task()
        #: The scope whose cancellation was ignored, if any was.
        self.stuck: trio.CancelScope | None = None

    @property
    def is_stuck(self) -> bool:
        return self.stuck is self.scope and self.deadline < math.inf

    @property
    def has_the_loop(self) -> bool:
        """Whether its call is the code that its loop runs at this moment."""
        if (call := Call.awaited_by(self.task)) is not None:
            return call.has_the_loop()
        return getattr(self.task.coro, "cr_running", False)


class Timekeeper:
    """Sleeps until the earliest deadline that it saw. Later calls can only have later ones."""

    def __init__(
        self, on_overdue: Callable[[Slot], None], on_stuck: Callable[[Slot], None]
    ) -> None:
        self.slots: list[Slot] = []
        #: It has no timer while no call runs, so the next call must `wake` it.
        self.dormant = True
        self._on_overdue = on_overdue
        self._on_stuck = on_stuck
        self._wakeup = Wakeup()
        self._first_deadline = math.inf

    def wake(self, deadline: float) -> None:
        self.dormant = False
        self._first_deadline = deadline
        self._wakeup.set()

    async def run(self, nursery: trio.Nursery) -> None:
        while True:
            await self._wakeup.wait()
            earliest = self._first_deadline
            while earliest < math.inf:
                await trio.sleep_until(earliest)
                earliest = self._cancel_overdue(trio.current_time(), nursery)
            self.dormant = self._first_deadline < math.inf  # with no timeout, never wake again

    def _cancel_overdue(self, now: float, nursery: trio.Nursery) -> float:
        """Returns the next deadline."""
        for slot in self.slots:
            if slot.deadline <= now and not slot.scope.cancel_called:
                slot.scope.cancel()
                self._on_overdue(slot)
                nursery.start_soon(self._see_it_end, slot, slot.scope)
        return min((slot.deadline for slot in self.slots if slot.deadline > now), default=math.inf)

    async def _see_it_end(self, slot: Slot, scope: trio.CancelScope) -> None:
        await trio.sleep(STUCK_SECONDS)
        if slot.scope is scope and slot.deadline < math.inf:
            slot.stuck = scope
            self._on_stuck(slot)
