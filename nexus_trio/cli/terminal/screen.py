"""Standard output and error while a worker runs: prints, logs and one live line below them."""

import errno
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from .output import discard, on_terminal

_ERASE = "\r\x1b[K"


class Screen:
    """Takes the live line away before each write to the terminal, and puts it back after.

    Rich's own live display would move prints to standard error and wrap them, and would miss
    the log handlers that hold on to a stream from before it began.
    """

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self._begin()
        os.register_at_fork(after_in_child=self._begin)  # another thread may have had the lock

    def _begin(self) -> None:
        self._lock = threading.RLock()  # the user's threads print too
        self._line = ""
        self._drawn = False
        self._mid_line = False

    def show(self, line: str) -> None:
        """Make this the live line. An empty one removes it."""
        with self._lock:
            self._line = line
            self._draw(line)

    def write(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._draw("")
            written = stream.write(text)
            stream.flush()
            if text:
                self._mid_line = not text.endswith("\n")
            self._draw(self._line)
            return written

    def _draw(self, line: str) -> None:
        if (line or self._drawn) and not self._mid_line:  # never over half of a print
            try:
                self.terminal.write(f"{_ERASE}{line}\r")
                self.terminal.flush()
            except OSError:  # the terminal is gone, which is no reason to stop work
                discard(self.terminal)
            self._drawn = bool(line)


class _SharedStream:
    """Stands in for `sys.stdout` or `sys.stderr`.

    A closed pipe is not the fault of the handler that happened to print, so it is reported to
    `on_closed` rather than raised. Otherwise `consume | head` would park the whole queue. Nor
    is a terminal that has gone away, after which the worker goes on without its output.
    """

    def __init__(self, stream: TextIO, screen: Screen | None, on_closed: Callable[[], None]):
        self._stream = stream
        self._screen = screen if stream.isatty() else None
        self._on_closed = on_closed

    def write(self, text: str) -> int:
        try:
            if self._screen is None:
                return self._stream.write(text)
            return self._screen.write(self._stream, text)
        except OSError as error:
            if not self._give_up_on(error):
                raise
            return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            if not self._give_up_on(error):
                raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _give_up_on(self, error: OSError) -> bool:
        """Discard the stream if `error` means that nobody reads it any more."""
        if isinstance(error, BrokenPipeError):
            discard(self._stream)
            self._on_closed()
            return True
        # A terminal that has hung up no longer passes `isatty`.
        if error.errno == errno.EIO and stat.S_ISCHR(os.fstat(self._stream.fileno()).st_mode):
            discard(self._stream)
            return True
        return False


@contextmanager
def share_streams(on_closed: Callable[[], None]) -> Iterator[Screen | None]:
    """Gives the screen, if there is a terminal. Enter it before the user's module is imported."""
    screen = Screen(sys.stderr) if on_terminal() else None
    out, err = (cast(TextIO, _SharedStream(s, screen, on_closed)) for s in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield screen
        finally:
            out.flush()
