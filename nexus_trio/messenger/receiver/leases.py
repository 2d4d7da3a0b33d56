"""Keeping every held message ours, however long it waits or runs."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import trio

from ..._util.errors import describe
from ..._util.throttle import ThrottledLog
from ..._util.wakeup import Wakeup
from .held import SETTLING, Held

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Leases:
    """Renews after a third of the lease, so that one renewal may fail without harm."""

    def __init__(self, dispatcher: Dispatcher, log: ThrottledLog) -> None:
        self._dispatcher = dispatcher
        self._log = log
        self._interval = dispatcher.receiver.lease / 3
        self._due = math.inf  # no timer runs while nothing is held
        self._wakeup = Wakeup()
        self._watch_wakeup = Wakeup()
        self._renewing = trio.Lock()

    def taken(self, at: float) -> None:
        """Messages were leased, no earlier than `at`."""
        if self._due == math.inf and self._interval < math.inf:
            self._due = at + self._interval
            self._wakeup.set()
            self._watch_wakeup.set()

    async def watch(self) -> None:
        """If no renewal gets through in time, the messages may be with another worker by now."""
        while True:
            due = self._due
            with trio.move_on_at(due + 2 * self._interval) as lease:
                await self._watch_wakeup.wait()
            if lease.cancelled_caught and self._due == due:
                self._recall(list(self._dispatcher.held))
                await trio.sleep(self._interval)

    async def keep(self) -> None:
        while True:
            with trio.move_on_at(self._due):
                await self._wakeup.wait()
            try:
                await self.renew_if_due()
            except Exception as error:
                self._log.log(
                    logging.ERROR, "Could not renew leases: %s", describe(error), error=error
                )
                await trio.sleep(min(self._interval / 2, 1))

    async def answer_recalls(self) -> None:
        dispatcher = self._dispatcher
        while True:
            await dispatcher.receiver.wait_recalled()
            dispatcher.hand_back_unstarted([h for h in dispatcher.held if h.delivery.recalled])
            dispatcher.outlets.flush()

    async def renew_if_due(self) -> None:
        if trio.current_time() < self._due:
            return
        async with self._renewing:
            if (now := trio.current_time()) >= self._due:
                await self._renew()
                self._due = now + self._interval if self._dispatcher.held else math.inf

    async def _renew(self) -> None:
        dispatcher = self._dispatcher
        if not (holdings := list(dispatcher.held)):
            return
        lost = set(await dispatcher.contact.renew([held.delivery for held in holdings]))
        self._recall([held for held in holdings if held.delivery in lost])

    def _recall(self, holdings: list[Held]) -> None:
        gone = [h for h in holdings if h.stage is not SETTLING and not h.delivery.recalled]
        for held in gone:
            held.delivery.recalled = True
        if gone:
            self._log.log(logging.WARNING, "The lease on %d message(s) was lost", len(gone))
            self._dispatcher.hand_back_unstarted(gone)
