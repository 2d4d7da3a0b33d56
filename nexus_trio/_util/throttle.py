"""Logging for things that can go wrong thousands of times a second."""

import logging
import math

import trio

from .errors import NexusError

LINES_A_MINUTE = 10


class ThrottledLog:
    """Writes the first few lines of each minute, and counts the rest."""

    def __init__(self, logger: logging.Logger, subject: str) -> None:
        self._logger = logger
        self._subject = subject
        self._minute_ends = -math.inf
        self._lines = 0

    def log(self, level: int, text: str, *args: object, error: BaseException | None = None) -> None:
        """Log a line, with the traceback of `error` unless its message says it all."""
        if trio.current_time() >= self._minute_ends:
            self.flush()
            self._minute_ends = trio.current_time() + 60
        self._lines += 1
        if self._lines <= LINES_A_MINUTE:
            plain = isinstance(error, NexusError)
            self._logger.log(level, text, *args, exc_info=None if plain else error)

    def flush(self) -> None:
        """Say how many lines were left out."""
        if self._lines > LINES_A_MINUTE:
            left_out = self._lines - LINES_A_MINUTE
            self._logger.warning("%d more %s were not logged", left_out, self._subject)
        self._lines = 0
