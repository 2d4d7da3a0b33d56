"""A worker process's reports, which go on when its loop is blocked."""

import math
import threading
import time
from typing import Protocol

import attrs

from ...worker.health import Health, HealthState
from ...worker.progress import STALLED_SECONDS
from ..monitoring.reports import Report
from .deadline import BEAT_SECONDS, HardDeadline

#: A report lists at most this many calls, the longest first.
CALLS_REPORTED = 200


class Overseer(Protocol):
    """Whoever this process answers to: its parent, or just its own health server."""

    def tell(self, report: Report) -> None:
        """Called from any thread."""

    async def wait_for_go(self) -> None: ...


class Reporter:
    """Both the loop and the deadline's thread call it."""

    def __init__(self, overseer: Overseer, deadline: HardDeadline) -> None:
        self._overseer = overseer
        self._deadline = deadline
        self._telling = threading.RLock()
        self._told_at = -math.inf
        #: What the loop last said.
        self.latest = Report()

    def tell(self, report: Report) -> None:
        with self._telling:
            self.latest, self._told_at = report, time.monotonic()
            if (blocked := self._deadline.blocked_seconds) > STALLED_SECONDS:
                stalled = Health(HealthState.STALLED, f"the loop is blocked for {blocked:.0f} s")
                report = attrs.evolve(report, health=stalled)
            # Not from the loop's report, since a blocked loop is when it matters most.
            running = self._deadline.running_calls()[:CALLS_REPORTED]
            max_silence = min(self._deadline.longest_wait(), 1e6)
            self._overseer.tell(attrs.evolve(report, running=running, max_silence=max_silence))

    def repeat_if_silent(self) -> None:
        """In the deadline's thread: speak for the loop when it is silent."""
        with self._telling:
            if time.monotonic() - self._told_at > 2 * BEAT_SECONDS:
                self.tell(self.latest)
