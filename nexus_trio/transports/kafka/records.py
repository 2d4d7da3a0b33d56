"""Kafka's records as our messages, and the three kinds of record in the failed topic.

That topic is a log like any other, so the failed store is kept as its history: a message is
*parked*, and a later record says that it was *requeued* or *removed*. A requeued record is also
the message itself again. The group reads it from there, so no other group sees it twice.
"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec

from ...messenger.envelope import Delivery, Outgoing, text_or_bytes
from ...messenger.errors import MessageError

Record: TypeAlias = Any  # aiokafka's ConsumerRecord, or the raw record that it is made from
Headers: TypeAlias = Sequence[tuple[str, bytes | None]]

NOTE_HEADER = "X-Nexus-Failed"
ID_HEADER = "X-Nexus-Message-Id"
#: The time of sending, in seconds since the epoch, where the record's timestamp is not that.
SENT_AT_HEADER = "X-Nexus-Sent-At"
#: A delivery's id is its partition and offset, or this and its offset in the failed topic.
REQUEUED_PREFIX = "requeued-"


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
    #: On a "removed" that ends nothing: a copy of the group's commit for the failed topic. Without
    #: it, a group that is deleted to replay its topic would get the requeued messages twice.
    commit: tuple[int, str] | None = None


class Draft(msgspec.Struct):
    """A record to write."""

    value: bytes | None
    key: bytes | None
    headers: Headers
    timestamp_ms: int | None = None


class Receipt(msgspec.Struct, gc=False):
    """A tuple for each message would keep the garbage collector busy."""

    #: The `Partition` that gave the delivery.
    partition: Any
    offset: int
    #: The record's, if a mapping cannot hold them.
    headers: Headers | None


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
        id=f"{REQUEUED_PREFIX}{stray.offset}", error=error, failed_at=time.time(),
    )  # fmt: skip
    return noted(note, None if old.null else stray.value, stray.key, stray.headers[:-1])


def drafts_of(batch: Sequence[Outgoing]) -> list[Draft]:
    now, drafts = time.time(), []
    for message in batch:
        if message.body is None and message.key is None:
            raise MessageError("a tombstone needs a key")
        # Retention goes by the timestamp, so an old one could have the record deleted unread.
        sent_at, timestamp = message.sent_at, now
        if sent_at is not None and abs(now - sent_at) < 1:
            timestamp = sent_at
            sent_at = None
        headers = identified(_encoded(message.headers), message.message_id, sent_at)
        drafts.append(Draft(message.body, message.key, headers, int(timestamp * 1000)))
    return drafts


def identified(
    own: Iterable[tuple[str, bytes | None]], message_id: str | None, sent_at: float | None
) -> Headers:
    """A message's own headers, and then those that say which message it is."""
    headers = [header for header in own if header[0] not in (ID_HEADER, SENT_AT_HEADER)]
    if sent_at is not None:
        headers.append((SENT_AT_HEADER, str(sent_at).encode()))
    if message_id is not None:
        headers.append((ID_HEADER, message_id.encode()))
    return headers


def deliveries_of(
    records: Iterable[Record], owner: Any, id_prefix: str, timestamps: bool
) -> list[Delivery]:
    """`timestamps` says whether a record's timestamp is its message's time of sending."""
    deliveries = []
    last: Headers | None = None
    for record in records:
        raw, value, key, offset = record.headers, record.value, record.key, record.offset
        raw_id = None
        if raw and raw[-1][0] == ID_HEADER:
            raw_id, raw = raw[-1][1], raw[:-1]
        if raw != last:  # apart from the id, most records repeat the last one's
            last, (headers, inner_id, sent_at) = raw, read_headers(raw)
            repeated = raw if len(dict(raw)) < len(raw) else None
            header_bytes = size_of_headers(raw)
        size, message_id, stamp = header_bytes, inner_id, sent_at
        if value:
            size += len(value)
        if key:
            size += len(key)
        if raw_id:
            size += len(raw_id)
            message_id = raw_id.decode("utf-8", "backslashreplace")
        elif message_id is None:
            message_id = f"{owner.name.topic}-{owner.name.partition}-{offset}"
        if stamp is None and timestamps and (milliseconds := record.timestamp or 0) > 0:
            stamp = milliseconds / 1000
        deliveries.append(
            Delivery(
                f"{id_prefix}{offset}", value, headers, key, 0, False,
                Receipt(owner, offset, repeated), False, message_id, stamp, size,
            )
        )  # fmt: skip
    return deliveries


def first_place(note: Note, failed_topic: str) -> str:
    """The id that a parked record had as a delivery, for one that was parked without it."""
    if note.id.startswith(REQUEUED_PREFIX):
        return f"{failed_topic}-0-{note.id.removeprefix(REQUEUED_PREFIX)}"
    return f"{note.topic}-{note.id}"


def own_headers(delivery: Delivery) -> Headers:
    """As the record had them."""
    return delivery.receipt.headers or list(_encoded(delivery.headers))


def read_headers(raw: Headers) -> tuple[dict[str, Any], str | None, float | None]:
    """The message's own headers, and its id and its time of sending if headers give them."""
    values = dict(raw)
    message_id = (values.pop(ID_HEADER, None) or b"").decode(errors="backslashreplace")
    sent_at = _seconds(values.pop(SENT_AT_HEADER, None))
    return {name: text_or_bytes(v) for name, v in values.items()}, message_id or None, sent_at


def _seconds(text: bytes | None) -> float | None:
    try:
        return float(text) if text and math.isfinite(float(text)) else None
    except ValueError:
        return None


def size_of_headers(raw: Headers) -> int:
    return sum([len(name) + len(value or b"") for name, value in raw])


def _encoded(headers: Mapping[str, Any]) -> Iterable[tuple[str, bytes | None]]:
    for name, value in headers.items():
        if not isinstance(value, str | bytes | None):
            raise MessageError(f"the header {name!r} must be text, bytes or None")
        yield name, value.encode() if isinstance(value, str) else value
