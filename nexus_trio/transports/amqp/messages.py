"""Messages as they come and go, and the copies that carry a count, a wait or a failure."""

import hashlib
import math
import time
from collections.abc import Callable
from typing import Any, Self

import msgspec
from pamqp import encode

from ...messenger.envelope import Delivery, Outgoing, text_or_bytes
from ...messenger.errors import MessageError, TransportError
from ...messenger.failed import FailedMessage, Failure
from ..plain_headers import TOMBSTONE, headers_for, key_in
from . import dead_letters
from .properties import PERSISTENT, Properties

#: The `timestamp` property has only whole seconds.
SENT_AT = "X-Nexus-Sent-At"
ATTEMPTS = "X-Nexus-Attempts"
CRASHES = "X-Nexus-Crashes"
SUSPECT = "X-Nexus-Suspect"
#: When its wait ends, by the writer's clock, and how long that wait was when it was written.
DUE, WAIT = "X-Nexus-Due", "X-Nexus-Wait"
#: Tells which delivery a copy in the holding queue stands for.
STANDS_FOR = "X-Nexus-Stands-For"
FAILED = "X-Nexus-Failed"
#: A copy travels by its queue's name, so the routing key that it first came with goes here.
ROUTING_KEY = "amqp.routing_key"
#: A serializer sees only headers, so these properties are shown as `amqp.type` and so on.
_SHOWN = ("type", "message_id", "correlation_id", "reply_to", "content_encoding", "app_id")
#: A quorum queue's own counts, which a copy starts again.
_DELIVERIES = ("x-delivery-count", "x-acquired-count")
#: Each copy writes these afresh.
_STATE = frozenset({ATTEMPTS, CRASHES, SUSPECT, DUE, WAIT, STANDS_FOR, FAILED, *_DELIVERIES})
#: A time past the year 5000 is in some other unit than seconds.
_MAX_SECONDS = 10**11


class Content(msgspec.Struct, gc=False):
    properties: bytes
    body: bytes

    @property
    def size(self) -> int:
        return len(self.properties) + len(self.body)


NO_CONTENT = Content(b"", b"")


class Publication(msgspec.Struct, gc=False):
    exchange: str
    routing_key: str
    content: Content


class Progress(msgspec.Struct, gc=False):
    """What a copy stores of a message's handling so far."""

    attempts: int = 0
    crashes: int = 0
    suspect: bool = False
    #: The delivery's `delay`, and when that ends by `time.monotonic`.
    delay: float = 0
    due: float = 0

    @classmethod
    def of(cls, delivery: Delivery) -> Self:
        due = time.monotonic() + delivery.delay
        return cls(delivery.attempts, delivery.crashes, delivery.suspect, delivery.delay, due)

    @classmethod
    def stored(cls, delivery: Delivery) -> Self:
        """What the broker has for it, for a copy that the receiver did not ask for."""
        recorded: Self | None = delivery.receipt.recorded
        return recorded or cls(delivery.attempts, delivery.crashes, delivery.suspect)

    @property
    def wait(self) -> float:
        """What is left of the delay."""
        return max(0, self.due - time.monotonic())


class FailureNote(msgspec.Struct):
    """Why a message is parked."""

    version: int
    id: str
    error: str = ""
    traceback: str = ""
    attempts: int = 0
    failed_at: float = 0


def compose(message: Outgoing) -> Content:
    sent_at = message.sent_at or time.time()
    if not 0 < sent_at < _MAX_SECONDS:
        raise MessageError(f"sent_at must be in seconds since the epoch, and {sent_at} is not")
    fields = {"delivery_mode": PERSISTENT, "timestamp": int(sent_at).to_bytes(8)}
    if message.message_id:
        fields["message_id"] = _short(message.message_id, "message_id")
    headers = {**headers_for(message), SENT_AT: str(sent_at)}
    for name in "CC", "BCC":  # the broker would close the channel, with the other sends on it
        if not isinstance(headers.get(name, []), list):
            raise MessageError(f"RabbitMQ reserves the header {name} for a list of routing keys")
    if "Content-Type" in headers:  # Symfony moves it too
        fields["content_type"] = _short(headers.pop("Content-Type"), "Content-Type")
    properties = Properties(fields, {})
    properties.write_headers(headers)
    return Content(properties.join(), message.body or b"")


def read(id: str, content: Content) -> tuple[Delivery, dict[str, Any]]:
    """The message, and apart from it the headers that only this transport reads."""
    properties = Properties.split(content.properties)
    fields, headers = properties.fields, properties.read_headers()
    if kind := fields.get("content_type"):
        headers.setdefault("Content-Type", kind[1:].decode(errors="backslashreplace"))
    if SENT_AT not in headers:  # we set no property that says more than the envelope does
        for name in _SHOWN:
            if value := fields.get("message_type" if name == "type" else name, b"")[1:]:
                headers[f"amqp.{name}"] = text_or_bytes(value)
    body = None if TOMBSTONE in headers and not content.body else content.body
    delivery = Delivery(id, body, headers, key_in(headers), size=content.size)
    delivery.message_id = (
        fields.get("message_id", b"")[1:].decode(errors="backslashreplace") or None
    )
    delivery.sent_at = (
        _seconds(headers.pop(SENT_AT, 0))
        or _seconds(int.from_bytes(fields.get("timestamp", b"")))
        or None
    )
    if _STATE.isdisjoint(headers):
        return delivery, {}
    ours = {name: headers.pop(name) for name in _STATE if name in headers}
    delivery.attempts, delivery.crashes = _count(ours.get(ATTEMPTS)), _count(ours.get(CRASHES))
    delivery.suspect = SUSPECT in ours
    # The second needs no clock, so a writer whose clock is ahead adds nothing to a wait.
    left = min(_seconds(ours.get(DUE)) - time.time(), _seconds(ours.get(WAIT)))
    delivery.delay = max(0, left)
    return delivery, ours


def waited(ours: dict[str, Any]) -> float:
    """For how long a copy that is not due yet has been in its queue."""
    return max(0, time.time() - _seconds(ours.get(DUE)) + _seconds(ours.get(WAIT)))


def without_our_deaths(content: Content, is_ours: Callable[[str], bool]) -> Content:
    properties = Properties.split(content.properties)
    dead_letters.erase(properties, is_ours)
    return Content(properties.join(), content.body)


def expiring(content: Content, seconds: float) -> Content:
    properties = Properties.split(content.properties)
    properties.fields["expiration"] = encode.short_string(str(math.ceil(seconds * 1000)))
    return Content(properties.join(), content.body)


def with_routing_key(content: Content, key: bytes) -> Content:
    properties = Properties.split(content.properties)
    if ROUTING_KEY.encode() not in properties.headers:
        properties.write_headers({ROUTING_KEY: key.decode(errors="backslashreplace")})
    return Content(properties.join(), content.body)


def handed_back(content: Content, id: str | None, progress: Progress) -> Content:
    return Content(_copy(content, id, progress, progress.wait).join(), content.body)


def deferred(content: Content, id: str, progress: Progress) -> Content:
    properties = _copy(content, id, progress, progress.wait, "expiration")
    dead_letters.hide_history(properties)
    dead_letters.hide_priority(properties)
    return Content(properties.join(), content.body)


def stand_in(content: Content, id: str, progress: Progress, ticket: str) -> Content:
    """The copy that comes back if this process dies."""
    properties = _copy(content, id, progress, progress.wait, "expiration")
    properties.write_headers({SUSPECT: "1", STANDS_FOR: ticket})
    dead_letters.hide_history(properties)
    return Content(properties.join(), content.body)


def parked(content: Content, failure: Failure, room: int) -> Content:
    """Properties must fit in `room` bytes, so beside huge headers the reason is cut short."""
    id, attempts = str(failure.delivery.id), failure.delivery.attempts
    properties = _copy(content, id, Progress(), 0, "expiration")
    for error, traceback in (failure.error, failure.traceback), (failure.error[:100], ""):
        note = FailureNote(1, id, error, traceback, attempts, time.time())
        properties.write_headers({FAILED: msgspec.json.encode(note).decode()})
        if len(joined := properties.join()) <= room:
            break
    return Content(joined, content.body)


def parked_again(content: Content) -> Content:
    properties = _copy(content, None, Progress(), 0)
    if note := Properties.split(content.properties).headers.get(FAILED.encode()):
        properties.headers[FAILED.encode()] = note
    return Content(properties.join(), content.body)


def read_parked(content: Content) -> FailedMessage:
    message, ours = read("", content)
    try:
        note = msgspec.json.decode(str(ours.get(FAILED)), type=FailureNote)
        message_id: str | None = message.message_id or note.id
    except msgspec.DecodeError:
        id = hashlib.sha256(content.body).hexdigest()[:16]
        note = FailureNote(1, id, "another program put this message in the failed queue")
        message_id = message.message_id  # not the hash, which two messages may share
    if note.version != 1:
        raise TransportError(
            f"a message was parked in format {note.version}, which needs a newer nexus-trio"
        )
    return FailedMessage(
        note.id, message.body, message.headers, message.key, note.error, note.traceback,
        note.attempts, note.failed_at, message_id=message_id, sent_at=message.sent_at,
    )  # fmt: skip


def _copy(
    content: Content, id: str | None, progress: Progress, wait: float, *without: str
) -> Properties:
    """`id` becomes the `message_id` of a message that has none."""
    properties = Properties.split(content.properties)
    dead_letters.reveal(properties)
    # The broker refuses a user_id that is not the sender's own.
    for name in ("user_id", *without):
        properties.fields.pop(name, None)
    properties.fields["delivery_mode"] = PERSISTENT
    if id and not properties.fields.get("message_id", b"")[1:]:
        properties.fields["message_id"] = _short(id, "message_id")
    for name in _STATE:
        properties.headers.pop(name.encode(), None)
    # The broker would send the copy to the queues that this one names, a second time.
    properties.rename(b"CC", b"X-Nexus-CC")
    state: dict[str, int | str] = {ATTEMPTS: progress.attempts, CRASHES: progress.crashes}
    if progress.suspect:
        state[SUSPECT] = "1"
    if wait := min(wait, _MAX_SECONDS / 2):
        state |= {DUE: _in_text(time.time() + wait), WAIT: _in_text(wait)}
    properties.write_headers({name: value for name, value in state.items() if value})
    return properties


def _short(text: Any, name: str) -> bytes:
    try:
        return encode.short_string(text)
    except (TypeError, ValueError) as error:
        raise MessageError(f"AMQP cannot carry this {name}: {error}") from None


def _in_text(seconds: float) -> str:
    return str(math.ceil(seconds * 1000) / 1000)


def _seconds(value: Any) -> float:
    """0 for anything else, as any client may have written the header."""
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        return 0
    return seconds if 0 < seconds < _MAX_SECONDS else 0


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 < value < 2**31 else 0
