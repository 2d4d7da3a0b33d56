"""Loggers that a program's logging set-up cannot switch off by accident."""

import logging
import sys
from typing import Any

from .errors import describe, printable

_FIELDS = "nexus_trio_fields"


class Logger(logging.LoggerAdapter[logging.Logger]):
    """By default, `dictConfig` disables every logger that exists, and ours are imported first.

    Levels, filters and handlers still apply, so a program can silence them on purpose.
    """

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))
        self.logger.addFilter(_spread_fields)

    def isEnabledFor(self, level: int) -> bool:
        self.logger.disabled = False
        return super().isEnabledFor(level)

    def log(
        self, level: int, msg: object, *args: object, fields: object = None, **options: Any
    ) -> None:
        """`fields` become attributes of the record. A filter that raises stops no worker."""
        try:
            if self.isEnabledFor(level):
                self.logger.log(level, msg, *args, extra={_FIELDS: fields}, stacklevel=2, **options)
        except Exception as error:
            line = f"{str(msg) % args if args else msg} (logging this failed: {describe(error)})"
            print(printable(line), file=sys.stderr)


def _spread_fields(record: logging.LogRecord) -> bool:
    """`extra` would raise if the program's record factory had set one of the same name."""
    vars(record).update(vars(record).pop(_FIELDS, None) or {})
    return True


def duration(seconds: float) -> str:
    """As people say it: 250 ms, 1.5 s, 59 min, 3 h, 7 days."""
    for unit, length, least in [("days", 86_400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)]:
        if (count := seconds / length) >= least:
            return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
