"""The forms in which `failed show` prints parked messages, a page at a time."""

import json
from collections.abc import Sequence
from typing import Protocol

from ..._util.errors import printable
from ...messenger.failed import FailedMessage
from ..terminal.fields import as_text, lossless, utc_time
from ..terminal.output import emit, printable_lines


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
                "Key": as_text(message.key),
                "Attempts": message.attempts,
                "Parked at": utc_time(message.failed_at),
                "Error": message.error,
                "Body": as_text(message.body),
            }
            lines = [printable(f"{k:9}  {v}").rstrip() for k, v in fields.items() if v is not None]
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
        "failed_at": utc_time(message.failed_at),
        "traceback": message.traceback,
    }
