"""The one task that keeps time for a receiver, however many of its messages wait."""

from __future__ import annotations

import heapq
import itertools
import math
from typing import TYPE_CHECKING

import trio

from ..._util.wakeup import Wakeup
from .held import Held

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Timer:
    """It sleeps in a cancel scope, so that others can bring the alarm forward without waking it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._retries: list[tuple[float, int, Held]] = []  # a heap
        self._tie_breaker = itertools.count()
        self._sleep = trio.CancelScope()
        self.wakeup = Wakeup()

    def unblock_after(self, held: Held, seconds: float) -> None:
        due = trio.current_time() + seconds
        heapq.heappush(self._retries, (due, next(self._tie_breaker), held))
        self._sleep.deadline = min(self._sleep.deadline, due)

    def wake_within_poll_interval(self) -> None:
        """A target that has refused a message may never say that it has room again."""
        due = trio.current_time() + self._dispatcher.config.poll_interval
        self._sleep.deadline = min(self._sleep.deadline, due)

    async def run(self) -> None:
        """Offer again what was refused, and what has waited out its delay."""
        dispatcher = self._dispatcher
        while True:
            due = self._retries[0][0] if self._retries else math.inf
            with trio.move_on_at(due) as self._sleep:
                if dispatcher.outlets.blocked:
                    self.wake_within_poll_interval()
                await self.wakeup.wait()
            dispatcher.outlets.offer_again()
            now = trio.current_time()
            while self._retries and self._retries[0][0] <= now:
                heapq.heappop(self._retries)[2].unblock()
            dispatcher.group.advance()
            dispatcher.room_wakeup.set()
