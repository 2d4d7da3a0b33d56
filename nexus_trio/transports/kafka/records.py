"""Kafka's records as our messages, and the three kinds of record in the failed topic.

That topic is a log like any other, so the failed store is kept as its history: a message is
*parked*, and a later record says that it was *requeued* or *removed*. A requeued record is also
the message itself again. The group reads it from there, so no other group sees it twice.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec

from ...messenger.envelope import text_or_bytes
from ...messenger.errors import MessageError

Record: TypeAlias = Any  # aiokafka's ConsumerRecord
Headers: TypeAlias = Sequence[tuple[str, bytes | None]]

NOTE_HEADER = "X-Nexus-Failed"


class Note(msgspec.Struct, omit_defaults=True):
    """The last header of a record in the failed topic, in JSON. The rest is the message's own."""

    version: Literal[1]
    kind: Literal["parked", "requeued", "removed"]
    topic: str
    group: str
    #: The offsets of the parked records that this one ends.
    ends: list[int] = []
    id: str = ""
    error: str = ""
    traceback: str = ""
    attempts: int = 0
    failed_at: float = 0
    #: aiokafka cannot write a record with neither key nor value, so its value is made empty.
    null: bool = False


class Draft(msgspec.Struct):
    """A record to write."""

    value: bytes | None
    key: bytes | None
    headers: Headers


def noted(note: Note, value: bytes | None, key: bytes | None, headers: Headers) -> Draft:
    note.null = value is None and key is None
    header = (NOTE_HEADER, msgspec.json.encode(note))
    return Draft(b"" if note.null else value, key, [*headers, header])


def take_note(record: Record, topic: str, group: str) -> Note | None:
    """Turn a record of the failed topic back into the original. `None` if it is not ours."""
    if not record.headers or record.headers[-1][0] != NOTE_HEADER:
        return None
    try:
        note = msgspec.json.decode(record.headers[-1][1] or b"", type=Note)
    except (msgspec.DecodeError, UnicodeError):
        return None
    if (note.topic, note.group) != (topic, group):
        return None
    record.headers = record.headers[:-1]
    if note.null:
        record.value = None
    return note


def read_headers(headers: Headers) -> dict[str, Any]:
    return {name: text_or_bytes(value) for name, value in headers}


def write_headers(headers: Mapping[str, Any]) -> Headers:
    return list(_encoded(headers))


def _encoded(headers: Mapping[str, Any]) -> Iterable[tuple[str, bytes | None]]:
    for name, value in headers.items():
        if not isinstance(value, str | bytes | None):
            raise MessageError(f"the header {name!r} must be text, bytes or None")
        yield name, value.encode() if isinstance(value, str) else value
