"""Kafka's records as our messages, and the three kinds of record in the failed topic.

That topic is a log like any other, so the failed store is kept as its history: a message is
*parked*, and a later record says that it was *requeued* or *removed*. A requeued record is also
the message itself again. The group reads it from there, so no other group sees it twice.
"""

import time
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


def _read_note(record: Record) -> Note | None:
    if not record.headers or record.headers[-1][0] != NOTE_HEADER:
        return None
    try:
        return msgspec.json.decode(record.headers[-1][1] or b"", type=Note)
    except (msgspec.DecodeError, UnicodeError):
        return None


def take_note(record: Record, topic: str, group: str) -> Note | None:
    """Turn a record of the failed topic back into the original. `None` if it is not ours."""
    note = _read_note(record)
    if note is None or (note.topic, note.group) != (topic, group):
        return None
    record.headers = record.headers[:-1]
    if note.null:
        record.value = None
    return note


def is_stray(record: Record, topic: str, group: str) -> bool:
    """Requeued for our group but another topic, whose workers will not see it once we have."""
    note = _read_note(record)
    return (
        note is not None and (note.kind, note.group) == ("requeued", group) and note.topic != topic
    )


def parked_again(stray: Record) -> Draft:
    old = msgspec.json.decode(stray.headers[-1][1], type=Note)
    error = (
        f"it was requeued, but a worker of another topic reads {stray.topic} for the group "
        f"{old.group}; give each topic its own group or its own failed_topic"
    )
    note = Note(
        1, "parked", old.topic, old.group,
        id=f"requeued-{stray.offset}", error=error, failed_at=time.time(),
    )  # fmt: skip
    return noted(note, None if old.null else stray.value, stray.key, stray.headers[:-1])


def read_headers(headers: Headers) -> dict[str, Any]:
    return {name: text_or_bytes(value) for name, value in headers}


def write_headers(headers: Mapping[str, Any]) -> Headers:
    return list(_encoded(headers))


def _encoded(headers: Mapping[str, Any]) -> Iterable[tuple[str, bytes | None]]:
    for name, value in headers.items():
        if not isinstance(value, str | bytes | None):
            raise MessageError(f"the header {name!r} must be text, bytes or None")
        yield name, value.encode() if isinstance(value, str) else value
