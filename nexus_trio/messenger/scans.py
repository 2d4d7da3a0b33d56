"""Reading through a queue for a limited time, on a broker that has no index for the answer."""

import math
import time
from typing import Any

from .._util.checks import require
from .._util.errors import NexusError

#: So many are read however long it takes, so a short queue's answer is whole on a slow day too.
_AT_LEAST = 1000


class PartialResultError(NexusError):
    """`scan_seconds` ran out before all that could change the answer had been read."""

    def __init__(self, found: Any, read: int, unread: int) -> None:
        super().__init__(found, read, unread)
        #: What the call would return, as far as it got.
        self.found = found
        self.read = read
        self.unread = unread

    def __str__(self) -> str:
        return f"{self.read} messages were read in the time allowed, and {self.unread} were not"


class Scan:
    """The time that one answer may take, and how far the transport has got with it."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None:
            require("scan_seconds", seconds, at_least=0)
        self._seconds = math.inf if seconds is None else seconds
        self._began = time.monotonic()
        self.read = 0
        #: Only a plain count fills this in. For other answers it follows from that count.
        self.unread = 0
        self.is_partial = False

    def gives_up(self, share: float = 1) -> bool:
        """Ask only when there is more to read. `share` is how much of the time may be gone."""
        if self.read < _AT_LEAST or time.monotonic() - self._began < share * self._seconds:
            return False
        self.is_partial = True
        return True
