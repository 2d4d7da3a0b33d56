"""Keeping every held message ours, however long it waits or runs."""

import logging
import math
import time
from collections.abc import Callable, Collection

import trio

from ..._util.errors import describe
from ..._util.throttle import ThrottledLog
from ..._util.wakeup import Wakeup
from .broker import Broker
from .job import Job


class Leases:
    """Renews after a third of the lease, so that one renewal may fail without harm.

    Trio's clock stands still while the machine sleeps, and the wall clock can be set. So a lease
    is in doubt as soon as either says that it has run out, and then it is renewed at once.
    """

    def __init__(
        self,
        broker: Broker,
        held: Collection[Job],
        on_checked: Callable[[list[Job]], None],
        log: ThrottledLog,
    ) -> None:
        """`on_checked` is given the messages that may be another worker's now; often none."""
        self._broker = broker
        self._held = held
        self._on_checked = on_checked
        self._log = log
        self._now = trio.lowlevel.current_clock().current_time
        self._seconds = broker.receiver.lease
        #: When the oldest lease ends, by each clock. No timer runs while nothing is held.
        self.ends = self.ends_by_wall = math.inf
        self._since_renewal = (math.inf, math.inf)  # the same, of those fetched since one began
        self._due = math.inf
        self._wakeup = Wakeup()
        self._watch_wakeup = Wakeup()
        self._renewing = trio.Lock()

    @property
    def in_doubt(self) -> bool:
        """Any thread may ask."""
        return self._now() >= self.ends or time.time() >= self.ends_by_wall

    def from_now(self) -> tuple[float, float]:
        """When a lease that is asked for now will end at the earliest."""
        return trio.current_time() + self._seconds, time.time() + self._seconds

    def taken(self, ends: tuple[float, float]) -> None:
        self._since_renewal = min(self._since_renewal, ends)
        if ends[0] < self.ends:
            self._end_at(ends)

    def renew_now(self) -> None:
        self._due = -math.inf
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
                await trio.sleep(min(self._seconds / 6, 1))

    async def watch(self) -> None:
        """If no renewal gets through in time, the messages may be with another worker by now."""
        while True:
            with trio.move_on_at(self.ends):
                await self._watch_wakeup.wait()
            if trio.current_time() >= self.ends:
                # What is running cannot be called off, so it is still renewed.
                self.ends = self.ends_by_wall = math.inf
                self._since_renewal = (math.inf, math.inf)
                self._on_checked(list(self._held))

    async def renew_if_due(self) -> None:
        if trio.current_time() < self._due:
            return
        async with self._renewing:
            if trio.current_time() < self._due:
                return
            ends, self._since_renewal = self.from_now(), (math.inf, math.inf)
            jobs = list(self._held)
            lost = set(await self._broker.renew([job.delivery for job in jobs]) if jobs else ())
            self._end_at(min(ends, self._since_renewal) if self._held else (math.inf, math.inf))
            self._on_checked([job for job in jobs if job.delivery in lost])

    def _end_at(self, ends: tuple[float, float]) -> None:
        self.ends, self.ends_by_wall = ends
        self._due = self.ends - self._seconds * 2 / 3 if self.ends < math.inf else math.inf
        self._wakeup.set()
        self._watch_wakeup.set()
