"""Keeping every held message ours, however long it waits or runs."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import trio

from ...actors.errors import describe
from ...actors.throttle import ThrottledLog
from ...actors.wakeup import Wakeup
from .held import SETTLING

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
        self._renewing = trio.Lock()

    def taken(self, at: float) -> None:
        """Messages were leased, no earlier than `at`."""
        if self._due == math.inf:
            self._due = at + self._interval
            self._wakeup.set()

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
        lost = set(await dispatcher.receiver.renew([held.delivery for held in holdings]))
        gone = [h for h in holdings if h.delivery in lost and h.stage is not SETTLING]
        for held in gone:
            held.delivery.recalled = True
        if gone:
            self._log.log(logging.WARNING, "The lease on %d message(s) was lost", len(gone))
            dispatcher.hand_back_unstarted(gone)
