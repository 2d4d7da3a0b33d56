"""Logging for things that can go wrong thousands of times a second."""

import math
import traceback
from collections import Counter
from collections.abc import Hashable, Mapping

import trio

from .errors import NexusError, bare, presentable
from .logs import Logger

LINES_A_MINUTE = 10
#: Any further kinds of line in one minute share an allowance.
KINDS_A_MINUTE = 100


class ThrottledLog:
    """Writes the first few lines of each kind in each minute, and counts the rest."""

    def __init__(self, logger: Logger, subject: str) -> None:
        self._logger = logger
        self._subject = subject
        self._minute_ends = -math.inf
        self._lines = Counter[Hashable]()

    def log(
        self,
        level: int,
        text: str,
        *args: object,
        error: BaseException | None = None,
        fields: Mapping[str, str | None] | None = None,
    ) -> None:
        """Log a line, with the traceback of `error` unless its message says it all."""
        if trio.current_time() >= self._minute_ends:
            self.flush()
            self._minute_ends = trio.current_time() + 60
        kind: Hashable = (level, text, _origin(error), fields and fields.get("message_type"))
        if kind not in self._lines and len(self._lines) >= KINDS_A_MINUTE:
            kind = level
        self._lines[kind] += 1
        if self._lines[kind] <= LINES_A_MINUTE:
            shown = None if error is None or isinstance(error, NexusError) else presentable(error)
            info = None if shown is None else (type(shown), shown, shown.__traceback__)
            self._logger.log(level, text, *args, exc_info=info, fields=fields)

    def flush(self) -> None:
        """Say how many lines were left out."""
        if left_out := sum(max(count - LINES_A_MINUTE, 0) for count in self._lines.values()):
            self._logger.warning("%d more %s were not logged", left_out, self._subject)
        self._lines.clear()


def _origin(error: BaseException | None) -> object:
    """Errors are of one kind if they have one class, and were raised by the same lines."""
    if error is None:
        return None
    frames = traceback.walk_tb((error := bare(error)).__traceback__)
    return type(error), frozenset((frame.f_code, line) for frame, line in frames)
