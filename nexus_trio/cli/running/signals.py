"""From SIGTERM and Ctrl-C to a stop: graceful at first, then at once, and at last by force.

These are real signal handlers, since Trio's signal receiver hears nothing while a user's
handler blocks the loop.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import trio

from .deadline import CLEAN_UP_SECONDS, HardDeadline

#: Symfony's workers stop on SIGQUIT too, and their process managers may be set to send it.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
#: After a second Ctrl-C, the time to hand messages back.
AT_ONCE_SECONDS = 1


class Interrupted(BaseException):
    """A signal came within `Stopper.interruptible`."""


class Stopper:
    """Collects the requests to stop, from any thread or signal, and passes them on to Trio."""

    def __init__(self, timeout: float, deadline: HardDeadline) -> None:
        self._deadline = deadline
        #: Why the first request was made, or `None` before one is.
        self.reason: str | None = None
        #: The seconds that running handlers get.
        self.timeout = timeout
        self._notify: Callable[[], None] | None = None
        self._interruptible = False
        self._signalled = False

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        if notify := self._notify:
            notify()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with ExitStack() as undo:
            for number in STOP_SIGNALS:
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
            self._deadline.end_in(self.timeout + CLEAN_UP_SECONDS, name)
        elif number == signal.SIGINT:
            self.timeout = 0
            self._deadline.end_in(AT_ONCE_SECONDS, "a second Ctrl-C")
        else:
            return
        self.request(f"received {name}")
        if self._interruptible:
            raise Interrupted
