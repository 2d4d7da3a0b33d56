"""From messages and a sender's options to what a broker is given."""

import os
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias, TypedDict

from .._util.errors import ConfigurationError
from .delays import Delay, seconds_until
from .envelope import Outgoing, Tombstone
from .errors import MessageError, TooLargeError
from .serializer import Serializer
from .state import Swap, entry_name
from .tracing import trace_headers

MAX_HEADER_SIZE = 64 * 2**10
UNIQUE_SECONDS = 3600

_generator = random.Random()  # our own, since the program may seed the global one
_random_bits = _generator.getrandbits
os.register_at_fork(after_in_child=_generator.seed)  # or each child's ids would begin alike

Key: TypeAlias = str | bytes | int | None


class MessageOptions(TypedDict, total=False):
    """What `send` and `ask` take by name."""

    #: Messages with the same key are handled in order. It may be a function of the message.
    key: Key | Callable[[Any], Key]
    #: A message with a delay, or a time `at` which it is due, joins its key's order then.
    delay: Delay
    at: datetime | None
    headers: Mapping[str, str] | None


class SendOptions(MessageOptions, total=False):
    """What `send` takes by name."""

    #: Nothing is queued if this value was sent within `unique_for`. It may be a function too.
    unique: Key | Callable[[Any], Key]
    unique_for: Delay


class Send(NamedTuple):
    messages: list[Any]
    #: The same, encoded.
    batch: list[Outgoing]
    delay: float
    #: If any message is unique: for each, the swap that it is queued with.
    swaps: Sequence[Swap | None] = ()

    def one_by_one(self) -> list[tuple["Send", Swap | None]]:
        """A unique message takes a step of its own."""
        if not self.swaps:
            return [(self, None)]
        each = zip(self.messages, self.batch, self.swaps, strict=True)
        return [(Send([message], [out], self.delay), swap) for message, out, swap in each]


def encode_send(
    serializer: Serializer,
    messages: Iterable[Any],
    *,
    key: Key | Callable[[Any], Key] = None,
    delay: Delay = 0,
    at: datetime | None = None,
    headers: Mapping[str, str] | None = None,
    unique: Key | Callable[[Any], Key] = None,
    unique_for: Delay = UNIQUE_SECONDS,
) -> Send:
    send = Send(list(messages), [], seconds_until(delay, at))
    extra = _checked(headers) if headers else {}
    for message in send.messages:
        if isinstance(message, Tombstone):
            send.batch.append(Outgoing(None, extra, encode_key(message.key)))
            continue
        body, own = serializer.encode(message)
        its_key = key(message) if callable(key) else key
        send.batch.append(Outgoing(body, {**own, **extra} if extra else own, encode_key(its_key)))
    return (
        send if unique is None else send._replace(swaps=_swaps(send.messages, unique, unique_for))
    )


def _swaps(
    messages: list[Any], unique: Key | Callable[[Any], Key], unique_for: Delay
) -> list[Swap | None]:
    if not (seconds := seconds_until(unique_for)):
        raise ConfigurationError(f"unique_for must be above 0, not {unique_for!r}")
    if len(messages) > 1 and not callable(unique):
        raise ConfigurationError(
            "one unique value would let only the first of these messages through; "
            "give a function of the message: unique=lambda order: order.id"
        )
    values = [unique(each) if callable(unique) else unique for each in messages]
    for value in values:
        if isinstance(value, bool) or value in ("", b""):
            raise ConfigurationError(
                f"unique must be a value that tells this message from others, such as 'order-7', "
                f"not {value!r}"
            )
    return [
        None if raw is None else Swap(entry_name("unique", raw), None, b"1", seconds)
        for raw in map(encode_key, values)
    ]


def stamped(batch: Sequence[Outgoing]) -> list[Outgoing]:
    """Copies that each have an id, a time and the current trace."""
    carrier, now = trace_headers(), time.time()
    return [
        Outgoing(
            each.body,
            {**carrier, **each.headers} if carrier else each.headers,
            each.key,
            each.message_id or _new_id(),
            each.sent_at or now,
        )
        for each in batch
    ]


def _new_id() -> str:
    """Not from `secrets`, whose system call gives the GIL away on each send.

    A restored snapshot, or a fork that Python is not told of, repeats the generator. So the
    process and the time are mixed in.
    """
    return f"{_random_bits(128) ^ os.getpid() << 64 ^ time.time_ns():032x}"


def ids_of(batch: Sequence[Outgoing]) -> list[str]:
    return [str(each.message_id) for each in batch]


def require_size(batch: Sequence[Outgoing], limit: int) -> None:
    for outgoing in batch:
        if outgoing.body is not None and len(outgoing.body) > limit:
            raise too_large(outgoing.body, limit)


def too_large(body: bytes, limit: int) -> MessageError:
    return TooLargeError(f"the message is {len(body)} bytes, over the max_message_size of {limit}")


def encode_key(key: Key) -> bytes | None:
    if key is None:
        return None
    if not isinstance(key, str | bytes | int):
        raise MessageError(f"a key must be a str, bytes or an int, not {type(key).__name__}")
    raw = key if isinstance(key, bytes) else str(key).encode(errors="surrogateescape")
    if len(raw) > MAX_HEADER_SIZE:
        raise MessageError(f"the key is {len(raw)} bytes, over the limit of {MAX_HEADER_SIZE}")
    return raw


def _checked(headers: Mapping[str, str]) -> Mapping[str, str]:
    size = 0
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise MessageError(f"header names and values must be text, and {name!r:.100} is not")
        try:
            size += len(name.encode()) + len(value.encode())
        except UnicodeError as error:
            raise MessageError(f"the header {name!r:.100} is not valid text: {error}") from None
    if size > MAX_HEADER_SIZE:
        raise MessageError(f"the headers are {size} bytes, over the limit of {MAX_HEADER_SIZE}")
    return headers
