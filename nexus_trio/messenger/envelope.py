"""A message on its way out, as the broker returns it, and as a router sees it."""

import copy
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from .symfony import read_stamps
from .tracing import TraceContextStamp, read_trace_context


# These two are made for every message, and a Struct costs a fifth of what an attrs class does.
class Outgoing(msgspec.Struct, gc=False):
    """An encoded message for `Transport.publish`."""

    body: bytes | None
    headers: Mapping[str, Any]
    key: bytes | None = None
    #: `publish` fills these in if they are missing. The time is in seconds since the epoch.
    message_id: str | None = None
    sent_at: float | None = None


class Delivery(msgspec.Struct, eq=False, gc=False):
    """An encoded message that a broker has leased to this worker."""

    id: int | str
    body: bytes | None
    headers: Mapping[str, Any]
    key: bytes | None = None
    #: Attempts that have failed so far.
    attempts: int = 0
    #: Its last holder vanished without a word, and this message may be why.
    suspect: bool = False
    #: Whatever the transport needs to settle it. The collector cannot see a cycle through this.
    receipt: Any = None
    #: The broker has taken it back, so it must not be started.
    recalled: bool = False
    #: The sender's id for the message, if it has one, and when it was sent.
    message_id: str | None = None
    sent_at: float | None = None
    #: About how many bytes the body, headers and key take together. 0 has the receiver count them.
    size: int = 0
    #: The count of crashes that a receiver last stored for it.
    crashes: int = 0
    #: The seconds from now for which it must not run, because it waits for a retry.
    delay: float = 0
    #: The name of its type, which a receiver sets before it hands the message back.
    type_name: str | None = None


@attrs.frozen
class UnknownMessage:
    """Stands in events and dead letters for a message that could not be decoded."""

    type: str | None
    body: bytes | None


@attrs.frozen
class Tombstone:
    """A message with a key and no body: Kafka's way to say that the key is deleted."""

    key: str | bytes | None


@attrs.frozen
class Envelope:
    """A decoded message, with what came along with it."""

    message: Any
    delivery: Delivery = attrs.field(factory=lambda: Delivery("", b"", {}), repr=False)

    @property
    def id(self) -> str:
        """The broker's name for the message."""
        return str(self.delivery.id)

    @property
    def message_id(self) -> str:
        """The id that `send` gave it, which retries, hand-backs, parking and requeueing keep.

        Another producer's message has its own id, or else its first place in the broker.
        """
        return self.delivery.message_id or self.id

    @property
    def sent_at(self) -> float | None:
        """When it was first sent, in seconds since the epoch, if that is known."""
        return self.delivery.sent_at

    @property
    def headers(self) -> Mapping[str, Any]:
        return copy.deepcopy(dict(self.delivery.headers))  # other messages and attempts share them

    @property
    def key(self) -> str | bytes | None:
        """The key as text, or as bytes if it is not UTF-8."""
        return text_or_bytes(self.delivery.key)

    @property
    def trace_context(self) -> TraceContextStamp | None:
        return read_trace_context(self.delivery.headers)

    @property
    def stamps(self) -> Mapping[str, list[Any]]:
        """Symfony's stamps, by the full name of their class, each as its decoded JSON."""
        return read_stamps(self.delivery.headers)

    def stamp(self, name: str) -> Any:
        """The last Symfony stamp of a class, such as ``"BusNameStamp"``, or `None`."""
        for cls, stamps in self.stamps.items():
            if stamps and name in (cls, cls.rpartition("\\")[2]):
                return stamps[-1]
        return None

    # What Nexus's own producers add. AMQP has properties for the first two.

    @property
    def correlation_id(self) -> str | None:
        return self._text("X-Nexus-Correlation-Id") or self._text("amqp.correlation_id")

    @property
    def reply_to(self) -> str | None:
        return self._text("X-Nexus-Reply-To") or self._text("amqp.reply_to")

    @property
    def source_path(self) -> str | None:
        return self._text("X-Nexus-Source-Path")

    @property
    def target_path(self) -> str | None:
        return self._text("X-Nexus-Target-Path")

    def _text(self, header: str) -> str | None:
        return self.delivery.headers.get(header)


def text_or_bytes(raw: bytes | None) -> str | bytes | None:
    """Brokers keep keys and header values as bytes, and either kind may have been sent."""
    try:
        return None if raw is None else raw.decode()
    except UnicodeDecodeError:
        return raw


def size_of(body: bytes | None, headers: Mapping[str, Any], key: bytes | None) -> int:
    """About how many bytes a message takes, for a transport that has no better figure."""
    texts = (value if isinstance(value, str | bytes) else str(value) for value in headers.values())
    return len(body or b"") + len(key or b"") + sum(map(len, headers)) + sum(map(len, texts))
