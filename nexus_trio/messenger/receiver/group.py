"""What the receivers of one worker share, and the line in which messages wait to start."""

from __future__ import annotations

import sys
from collections import deque
from typing import TYPE_CHECKING

import attrs
import trio

from ..._util.checks import require
from .held import OFFERED, READY, Held
from .lanes import Lanes

if TYPE_CHECKING:
    from .dispatcher import Dispatcher
    from .telemetry import Telemetry


@attrs.frozen
class ReceiverStatistics:
    """Totals since the start, apart from `in_flight`: what is held now, waiting or not."""

    processed: int
    in_flight: int
    failed_attempts: int
    parked: int


class ReceiverGroup:
    """Receivers that act as one worker.

    Together they process exactly `message_limit` messages, start none once `failure_limit`
    attempts have failed, keep the order of route keys, and run the suspects of a crash alone.
    """

    def __init__(self, message_limit: int | None = None, failure_limit: int | None = None) -> None:
        for name, limit in [("message_limit", message_limit), ("failure_limit", failure_limit)]:
            if limit is not None:
                require(name, limit, at_least=1, whole=True)
        self.members: list[Dispatcher] = []
        #: Of past members too, whose totals still count.
        self.telemetries: list[Telemetry] = []
        self.lanes = Lanes[Held]()
        self.line: deque[Held] = deque()
        #: How many more may start. A message takes one, and gives it back if it must try again.
        self.budget = message_limit or sys.maxsize
        #: Messages that are offered or running.
        self.out = 0
        #: The suspect that has the worker to itself.
        self.on_trial: Held | None = None
        self.fetched = self.processed = self.failed_attempts = self.parked = 0
        #: Whether a batch stops waiting to fill as soon as the brokers have no more.
        self.flush_when_dry = False
        #: When a message was last settled or set aside, or the wait for one began.
        self.progressed_at = 0.0
        self._failure_limit = failure_limit
        self._advancing = False
        self._idle = trio.lowlevel.ParkingLot()

    def statistics(self) -> ReceiverStatistics:
        in_flight = sum(len(member.held) for member in self.members)
        return ReceiverStatistics(self.processed, in_flight, self.failed_attempts, self.parked)

    async def wait_idle(self) -> None:
        """Wait until no receiver holds a message, and the last fetch of each found none."""
        await trio.lowlevel.checkpoint()
        while not self._is_idle():
            await self._idle.park()

    def advance(self) -> None:
        """Offer messages from the front of the line for as long as they may start."""
        if self._advancing:  # an offer led back here; the loop below will see what it added
            return
        self._advancing = True
        try:
            line = self.line
            if not self.out:
                self.progressed_at = trio.current_time()
            while line and self.budget > 0 and self.on_trial is None:
                held = line[0]
                priority = held.dispatcher.priority
                if held.stage is not READY or (priority is not None and priority.defers(held)):
                    line.popleft()
                    continue
                suspect = held.delivery.suspect
                if suspect and self.out:
                    self.flush()
                    break
                line.popleft()
                held.stage = OFFERED
                self.budget -= 1
                self.out += 1
                if suspect:
                    self.on_trial = held
                    held.dispatcher.trials.begin(held)
                else:
                    held.outlet.push(held)
            if self.budget <= 0:
                self.flush()
        finally:
            self._advancing = False

    def spend(self, count: int) -> None:
        """So many messages have started without going through the line."""
        self.budget -= count
        self.out += count
        if count and self.budget <= 0:
            self.flush()

    def end_trial(self) -> None:
        self.on_trial = None
        self.advance()
        self.changed()

    def leave(self, member: Dispatcher) -> None:
        """A receiver has ended. What it could not settle must not hold the others up."""
        self.members.remove(member)
        if member.priority is not None:
            member.priority.review()
        for held in member.held:
            member.order.leave(held)
        if self.on_trial in member.held:
            self.on_trial = None
        self.advance()
        self.changed()

    def count_failed_attempt(self) -> None:
        self.failed_attempts += 1
        if self.failed_attempts == self._failure_limit:
            for member in self.members:
                member.close()

    def flush(self) -> None:
        """Nothing more will be offered for now, so batches should not wait to fill."""
        for member in self.members:
            member.outlets.flush()

    def changed(self) -> None:
        """Something was settled or set aside, so there may be room to fetch."""
        self.progressed_at = trio.current_time()
        for member in self.members:
            member.room_wakeup.set()
        self.notice_idle()

    def notice_idle(self) -> None:
        if self._idle and self._is_idle():
            self._idle.unpark_all()

    def _is_idle(self) -> bool:
        return bool(self.members) and all(m.ran_dry and not m.held for m in self.members)
