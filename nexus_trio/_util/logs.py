"""Loggers that a program's logging set-up cannot switch off by accident."""

import logging
from collections.abc import MutableMapping
from typing import Any


class Logger(logging.LoggerAdapter[logging.Logger]):
    """By default, `dictConfig` disables every logger that exists, and ours are imported first.

    Levels, filters and handlers still apply, so a program can silence them on purpose.
    """

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def isEnabledFor(self, level: int) -> bool:
        self.logger.disabled = False
        return super().isEnabledFor(level)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> Any:
        return msg, kwargs  # or it would drop the call's `extra`


def duration(seconds: float) -> str:
    """As people say it: 250 ms, 1.5 s, 59 min, 3 h, 7 days."""
    for unit, length, least in [("days", 86_400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)]:
        if (count := seconds / length) >= least:
            return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
