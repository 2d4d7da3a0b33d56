"""The forms in which `failed show` prints parked messages, a page at a time."""

import base64
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Protocol

from ..messenger.failed import FailedMessage
from .output import emit, printable_lines, row


class Listing(Protocol):
    def add(self, name: str, page: Sequence[FailedMessage]) -> None: ...

    def finish(self) -> None: ...


class DetailListing:
    """Each message in full, with its body and traceback."""

    def __init__(self, named: bool) -> None:
        self._named = named

    def add(self, name: str, page: Sequence[FailedMessage]) -> None:
        for message in page:
            fields = {
                "Endpoint": name if self._named else None,
                "Id": message.id,
                "Type": message.type,
                "Key": _text(message.key),
                "Attempts": message.attempts,
                "Parked at": failure_time(message),
                "Error": message.error,
                "Body": _text(message.body),
            }
            lines = [row(field, (9, 0)) for field in fields.items() if field[1] is not None]
            if message.traceback:
                lines.append(printable_lines(message.traceback, indent="    "))
            emit("\n".join(lines), end="\n\n")

    def finish(self) -> None:
        """Nothing follows the last message."""


class JsonListing:
    """One JSON list. It is ASCII, so no character in it can drive a terminal."""

    def __init__(self) -> None:
        self._begun = False

    def add(self, name: str, page: Sequence[FailedMessage]) -> None:
        objects = ",\n".join(json.dumps(_as_object(name, message)) for message in page)
        emit((",\n" if self._begun else "[\n") + objects, end="")
        self._begun = True

    def finish(self) -> None:
        emit("\n]" if self._begun else "[]")


def _as_object(name: str, message: FailedMessage) -> dict[str, object]:
    return {
        "transport": name,
        "id": message.id,
        "type": message.type,
        "error": message.error,
        "attempts": message.attempts,
        **lossless("body", message.body),
        **lossless("key", message.key),
        "failed_at": failure_time(message),
        "traceback": message.traceback,
    }


def lossless(name: str, raw: bytes | None) -> dict[str, str | None]:
    """The text, and beside it the exact bytes if they are not UTF-8."""
    text = _text(raw)
    if raw is None or text is None or text.encode() == raw:
        return {name: text}
    return {name: text, f"{name}_base64": base64.b64encode(raw).decode()}


def _text(raw: bytes | None) -> str | None:
    return None if raw is None else raw.decode(errors="backslashreplace")


def failure_time(message: FailedMessage) -> str:
    return datetime.fromtimestamp(message.failed_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
