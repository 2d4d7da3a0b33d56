"""A message's bytes and times as text, for tables and for JSON."""

import base64
from datetime import UTC, datetime

_END_OF_CALENDAR = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()


def as_text(raw: bytes | None) -> str | None:
    return None if raw is None else raw.decode(errors="backslashreplace")


def lossless(name: str, raw: bytes | None) -> dict[str, str | None]:
    """The text, and beside it the exact bytes if they are not UTF-8."""
    text = as_text(raw)
    if raw is None or text is None or text.encode() == raw:
        return {name: text}
    return {name: text, f"{name}_base64": base64.b64encode(raw).decode()}


def utc_time(timestamp: float) -> str:
    """Another program may have stored any number, so it is kept within the calendar."""
    moment = datetime.fromtimestamp(max(0, min(timestamp, _END_OF_CALENDAR)), UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
