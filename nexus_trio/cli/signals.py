"""From SIGTERM and Ctrl-C to a stop: graceful at first, then at once, and at last by force.

These are real signal handlers, since Trio's signal receiver hears nothing while a user's
handler blocks the loop.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import trio

from .exits import ExitCode

logger = logging.getLogger("nexus_trio.cli")

#: After a second Ctrl-C, the time to hand messages back.
AT_ONCE_SECONDS = 1
#: After the shutdown timeout, the time to flush acks and leave the lifespan.
CLEAN_UP_SECONDS = 5


class Interrupted(BaseException):
    """A signal came within `Stopper.interruptible`."""


class Stopper:
    """Collects the requests to stop, from any thread or signal, and passes them on to Trio."""

    def __init__(self, timeout: float) -> None:
        #: Why the first request was made, or `None` before one is.
        self.reason: str | None = None
        #: The seconds that running handlers get.
        self.timeout = timeout
        self._notify: Callable[[], None] | None = None
        self._interruptible = False
        self._signalled = False
        self._timers: list[threading.Timer] = []

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        if notify := self._notify:
            notify()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._disarm)
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For start-up code with no checkpoints, such as an import: a signal raises in it."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    @contextmanager
    def calling(self, stop: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `stop` in the Trio loop for each request, or for a past one."""
        token = trio.lowlevel.current_trio_token()
        self._notify = lambda: token.run_sync_soon(stop, idempotent=True)
        try:
            if self.reason is not None:
                stop()
            yield
        finally:
            self._notify = None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C escalates: supervisors often send SIGTERM to a process and to its group.
        name = signal.Signals(number).name
        if not self._signalled:
            self._signalled = True
            self._force_in(self.timeout + CLEAN_UP_SECONDS, name)
        elif number == signal.SIGINT:
            self.timeout = 0
            self._force_in(AT_ONCE_SECONDS, "a second Ctrl-C")
        else:
            return
        self.request(f"received {name}")
        if self._interruptible:
            raise Interrupted

    def _force_in(self, seconds: float, cause: str) -> None:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _force_exit, (seconds, cause))
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def _disarm(self) -> None:
        for timer in self._timers:
            timer.cancel()


def _force_exit(seconds: float, cause: str) -> None:
    def last_words() -> None:
        logger.error(
            "Ended by force: still running %g s after %s. "
            "The messages in flight come back when their leases end",
            seconds, cause,
        )  # fmt: skip
        sys.stdout.flush()

    # A full pipe may be the very thing that blocks the loop, so do not wait long for the write.
    writer = threading.Thread(target=last_words, daemon=True)
    writer.start()
    writer.join(0.5)
    os._exit(ExitCode.FORCED)
