"""Plain logs on standard error, for programs that set up none of their own."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..actors.errors import printable
from .output import printable_lines

# These log every retry while their broker is away. The transports say the same, once.
_CLIENTS = ("aiokafka", "aiormq")


class PlainFormatter(logging.Formatter):
    """One line for each record. Tracebacks are indented, so no text can pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        lines = [printable(f"{when} {record.levelname} {record.name}: {record.getMessage()}")]
        if record.exc_info:
            lines.append(printable_lines(self.formatException(record.exc_info), indent="    "))
        if record.stack_info:
            lines.append(printable_lines(record.stack_info, indent="    "))
        return "\n".join(lines)


@contextmanager
def default_logging(*, quiet: bool = False) -> Iterator[None]:
    """Show the records that the user's set-up has no handler for. Enter it after their import."""
    root, ours = logging.getLogger(), logging.getLogger("nexus_trio")
    with ExitStack() as undo:
        if not root.handlers:
            handler = logging.StreamHandler()
            handler.setFormatter(PlainFormatter())
            handler.addFilter(_has_no_other_handler)
            root.addHandler(handler)
            undo.callback(root.removeHandler, handler)
            if not quiet and ours.level == logging.NOTSET and root.level == logging.WARNING:
                ours.setLevel(logging.INFO)
                undo.callback(ours.setLevel, logging.NOTSET)
            for client in map(logging.getLogger, _CLIENTS):
                if client.level == logging.NOTSET:
                    client.setLevel(logging.CRITICAL)
                    undo.callback(client.setLevel, logging.NOTSET)
        yield


def _has_no_other_handler(record: logging.LogRecord) -> bool:
    logger = logging.getLogger(record.name)
    while logger.parent is not None:
        if any(not isinstance(each, logging.NullHandler) for each in logger.handlers):
            return False
        logger = logger.parent
    return True
