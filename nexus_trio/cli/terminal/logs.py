"""Plain logs on standard error, for programs that set up none of their own."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from opentelemetry import trace

from ..._util.errors import printable
from .output import printable_lines

# These log every retry while their broker is away. The transports say the same, once.
_CLIENTS = ("aiokafka", "aiormq")
#: What a line about one message carries.
_FIELDS = ("message_id", "message_type", "handler")


class PlainFormatter(logging.Formatter):
    """One line for each record. Tracebacks are indented, so no text can pose as a record."""

    def __init__(self, with_pid: bool = False) -> None:
        super().__init__()
        self._with_pid = with_pid

    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        when += f" [{record.process}]" if self._with_pid else ""
        lines = [printable(f"{when} {record.levelname} {record.name}: {record.getMessage()}")]
        if record.exc_info:
            lines.append(printable_lines(self.formatException(record.exc_info), indent="    "))
        if record.stack_info:
            lines.append(printable_lines(record.stack_info, indent="    "))
        return "\n".join(lines)


class JsonFormatter(logging.Formatter):
    """One JSON object for each record, in ASCII, with the trace that it was logged in."""

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        fields |= {name: v for name in _FIELDS if isinstance(v := getattr(record, name, None), str)}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        if (span := trace.get_current_span().get_span_context()).is_valid:
            fields |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        return json.dumps(fields)


@contextmanager
def default_logging(
    *, quiet: bool = False, as_json: bool = False, with_pid: bool = False, for_now: bool = False
) -> Iterator[None]:
    """Show the records that the user's set-up has no handler for. Enter it after their import.

    `for_now` leaves the root logger without a handler, or `basicConfig` would do nothing.
    """
    root, ours = logging.getLogger(), logging.getLogger("nexus_trio")
    with ExitStack() as undo:
        if all(isinstance(each, logging.NullHandler) for each in root.handlers):
            handler = logging.StreamHandler()
            handler.setFormatter(JsonFormatter() if as_json else PlainFormatter(with_pid))
            handler.addFilter(_has_no_other_handler)
            if for_now and not root.handlers:
                undo.callback(setattr, logging, "lastResort", logging.lastResort)
                logging.lastResort = handler
            else:
                root.addHandler(handler)
                undo.callback(root.removeHandler, handler)
            if as_json and not for_now:  # it adds a handler that would hide the last resort
                logging.captureWarnings(True)
                undo.callback(logging.captureWarnings, False)
            if not quiet and ours.level == logging.NOTSET and root.level == logging.WARNING:
                undo.enter_context(_level(ours, logging.INFO))
            for client in map(logging.getLogger, _CLIENTS):
                if client.level == logging.NOTSET:
                    undo.enter_context(_level(client, logging.CRITICAL))
        yield


@contextmanager
def _level(logger: logging.Logger, level: int) -> Iterator[None]:
    logger.setLevel(level)
    try:
        yield
    finally:
        if logger.level == level:  # or the user has set one of their own meanwhile
            logger.setLevel(logging.NOTSET)


def _has_no_other_handler(record: logging.LogRecord) -> bool:
    logger = logging.getLogger(record.name)
    while logger.parent is not None:
        if any(not isinstance(each, logging.NullHandler) for each in logger.handlers):
            return False
        logger = logger.parent
    return True
