"""Telling a listener, usually the watchdog, how many messages were processed."""

from ..._util.throttle import ThrottledLog
from ...actors.ref import ActorRef, inbox_of
from ...lifecycle.watchdog import AttemptsFailed, LifecycleWatchdog, MessagesProcessed
from ..routing import Tellable
from .batcher import Batcher


class Reports:
    def __init__(self, listener: Tellable | None, log: ThrottledLog) -> None:
        self._listener = listener
        self._inbox = inbox_of(listener) if isinstance(listener, ActorRef) else None
        self.batcher = Batcher("report to the listener", self._send, log)
        self._to_leave_out = 0

    def leave_one_out(self) -> None:
        """For a message that must not count towards the limit."""
        self._to_leave_out += 1

    def processed(self, count: int) -> None:
        count -= (left_out := min(count, self._to_leave_out))
        self._to_leave_out -= left_out
        if count and self._listener is not None:
            self.batcher.put(MessagesProcessed(count))

    def attempt_failed(self) -> None:
        if self._inbox is not None and isinstance(self._inbox.read_by, LifecycleWatchdog):
            self.batcher.put(AttemptsFailed(1))

    async def _send(self, reports: list[MessagesProcessed | AttemptsFailed]) -> None:
        for kind in (MessagesProcessed, AttemptsFailed):
            count = sum(report.count for report in reports if isinstance(report, kind))
            if count and self._listener and (self._inbox is None or self._inbox.accepting):
                await self._listener.tell(kind(count))
