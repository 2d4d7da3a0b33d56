"""Messages as they come and go, and the copies that carry a count or a failure."""

import hashlib
import time
from typing import Any

import msgspec
from pamqp import encode

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import MessageError, TransportError
from ...messenger.failed import FailedMessage, Failure
from ..plain_headers import TOMBSTONE, headers_for, key_in
from .properties import PERSISTENT, Properties

ATTEMPTS = "X-Nexus-Attempts"
SUSPECT = "X-Nexus-Suspect"
#: Tells which delivery a copy in the holding queue stands for.
STANDS_FOR = "X-Nexus-Stands-For"
FAILED = "X-Nexus-Failed"
_OURS = (ATTEMPTS, SUSPECT, STANDS_FOR, FAILED)


class Content(msgspec.Struct, gc=False):
    properties: bytes
    body: bytes


class Draft(msgspec.Struct, gc=False):
    exchange: str
    routing_key: str
    content: Content


class Note(msgspec.Struct):
    """Why a message is parked."""

    version: int
    id: str
    error: str = ""
    traceback: str = ""
    attempts: int = 0
    failed_at: float = 0


def compose(message: Outgoing) -> Content:
    fields = {"delivery_mode": PERSISTENT, "timestamp": int(time.time()).to_bytes(8)}
    headers = dict(headers_for(message))
    if "Content-Type" in headers:  # Symfony moves it too
        try:
            fields["content_type"] = encode.short_string(headers.pop("Content-Type"))
        except TypeError as error:
            raise MessageError(f"AMQP cannot carry this Content-Type: {error}") from None
    properties = Properties(fields, {})
    properties.write_headers(headers)
    return Content(properties.join(), message.body or b"")


def read(id: str, content: Content) -> tuple[Delivery, dict[str, Any]]:
    """The message, and apart from it the headers that only this transport reads."""
    properties = Properties.split(content.properties)
    headers = properties.read_headers()
    if kind := properties.fields.get("content_type"):
        headers.setdefault("Content-Type", kind[1:].decode(errors="backslashreplace"))
    ours = {name: headers.pop(name) for name in _OURS if name in headers}
    body = None if TOMBSTONE in headers and not content.body else content.body
    attempts = ours.get(ATTEMPTS)
    attempts = attempts if isinstance(attempts, int) and 0 < attempts < 2**31 else 0
    return Delivery(id, body, headers, key_in(headers), attempts, SUSPECT in ours), ours


def handed_back(content: Content, attempts: int, suspect: bool) -> Content:
    properties = _copy(content)
    if attempts:
        properties.write_headers({ATTEMPTS: attempts})
    if suspect:
        properties.write_headers({SUSPECT: "1"})
    return Content(properties.join(), content.body)


def stand_in(content: Content, id: str, attempts: int, queue: str) -> Content:
    """The copy that comes back to `queue` if this process dies."""
    properties = _copy(content, "expiration")
    properties.write_headers({ATTEMPTS: attempts, SUSPECT: "1", STANDS_FOR: id})
    # The broker drops a dead letter that is bound for a queue in which it has died before.
    if b"\x05queueS" + encode.long_string(queue) in properties.headers.get(b"x-death", b""):
        properties.rename(b"x-death", b"X-Nexus-Earlier-Death")
    return Content(properties.join(), content.body)


def parked(content: Content, failure: Failure, room: int) -> Content:
    """Properties must fit in `room` bytes, so beside huge headers the reason is cut short."""
    properties, delivery = _copy(content, "expiration"), failure.delivery
    for error, traceback in (failure.error, failure.traceback), (failure.error[:100], ""):
        note = Note(1, str(delivery.id), error, traceback, delivery.attempts, time.time())
        properties.write_headers({FAILED: msgspec.json.encode(note).decode()})
        if len(joined := properties.join()) <= room:
            break
    return Content(joined, content.body)


def read_parked(content: Content) -> FailedMessage:
    message, ours = read("", content)
    try:
        note = msgspec.json.decode(str(ours.get(FAILED)), type=Note)
    except msgspec.DecodeError:
        id = hashlib.sha256(content.body).hexdigest()[:16]
        note = Note(1, id, "another program put this message in the failed queue")
    if note.version != 1:
        raise TransportError(
            f"a message was parked in format {note.version}, which needs a newer nexus-trio"
        )
    return FailedMessage(
        note.id, message.body, message.headers, message.key, note.error, note.traceback,
        note.attempts, note.failed_at,
    )  # fmt: skip


def _copy(content: Content, *without: str) -> Properties:
    properties = Properties.split(content.properties)
    # The broker refuses a user_id that is not the sender's own.
    for name in ("user_id", *without):
        properties.fields.pop(name, None)
    properties.fields["delivery_mode"] = PERSISTENT
    for name in _OURS:
        properties.headers.pop(name.encode(), None)
    # The broker would send the copy to the queues that this one names, a second time.
    properties.rename(b"CC", b"X-Nexus-CC")
    return properties
