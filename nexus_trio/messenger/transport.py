"""What every broker offers: to a receiver, to producers and to operators."""

import abc
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime
from typing import Any, Protocol, TypeAlias

import attrs
import trio

from .delays import Delay, seconds_until
from .envelope import Delivery, Outgoing, Tombstone
from .errors import MessageError, TooLargeError
from .failed import FailedMessage, FailedStore, Failure
from .serializer import Serializer
from .tables import QueueTable
from .tracing import sending_span, trace_headers

MAX_MESSAGE_SIZE = 16 * 2**20
MAX_HEADER_SIZE = 64 * 2**10

Key: TypeAlias = str | bytes | int | None
#: Has the transport's own run of Trio await a function, and blocks until that has ended.
InTrio: TypeAlias = Callable[[Callable[[], Awaitable[None]]], None]


@attrs.frozen(kw_only=True)
class Abilities:
    """What a broker can do for a message that has to wait. The rest waits in the worker."""

    #: `release` and `record_attempts` also store each delivery's `crashes` and `delay`. It comes
    #: back with that count, and with what is left of that delay.
    stores_waits: bool = False
    #: It has `defer`.
    defers: bool = False
    #: A message that is handed back keeps its place. Of one key, a fetch gives only the first
    #: unsettled message and those right behind it, so a key is with one worker at a time.
    keeps_order: bool = False
    #: `get` and `wait` take `skip`.
    skips_types: bool = False
    #: Another worker can take what this one hands back.
    shares_work: bool = True


class Receiver(Protocol):
    """The side of a broker that a `ReceiverActor` uses. Everything goes by the batch.

    Any call may raise, and a later one reconnects. Calls may overlap. `ack`, `reject`, `release`,
    `defer` and `renew` return the deliveries that were no longer this worker's, and leave those
    alone.
    """

    serializer: Serializer
    #: Bodies larger than this are parked unread.
    max_message_size: int = MAX_MESSAGE_SIZE
    #: Seconds for which a delivery stays ours, from the start of the `get` or `renew` call. That
    #: must hold even if the whole process is frozen meanwhile.
    lease: float = math.inf
    #: Put on spans and counters.
    attributes: Mapping[str, str] = {}
    abilities: Abilities = Abilities()

    @abc.abstractmethod
    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        """Lease what is ready now: at most `limit`, and no more once `max_bytes` is reached.

        Bodies, headers and keys all count as bytes. If it is cancelled, nothing was leased.

        `skip` is given only if the broker `skips_types`. It names the types to leave for later, or
        for other workers. A message's type is the `type_name` that it was last handed back with, or
        else its `type` header.
        """

    @abc.abstractmethod
    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        """Return when `get` is worth calling again: on news, or after `timeout` seconds.

        A transport that hears of every arrival may ignore the timeout. It is often cancelled.
        """

    def blocked_by(self) -> str | None:
        """The transport's own cap, in words, while that keeps `get` from giving what is ready."""
        return None

    async def wait_recalled(self) -> None:
        """Return when the broker wants deliveries back. They are marked `recalled` by then."""
        await trio.sleep_forever()

    @abc.abstractmethod
    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """These are done with."""

    @abc.abstractmethod
    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        """Copy these to the failed store, and only then settle them."""

    @abc.abstractmethod
    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """Hand these back for anyone to take at once, keeping `attempts` and `suspect`."""

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """Like `release`, but each waits in the broker for its `delay`, and counts as delayed.

        Only this group of workers gets it again. It may come early, with the rest of its `delay`.
        Once due it is still first on its key, but comes after the messages that were ready by then:
        or retries that keep falling due would keep those out for good.
        """
        return await self.release(deliveries)

    @abc.abstractmethod
    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """Keep these for another `lease` seconds."""

    @abc.abstractmethod
    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        """Store the counts that these come back with if the process dies. They stay ours."""


@attrs.frozen
class TransportStatistics:
    """How many messages a queue holds, in each state."""

    ready: int
    delayed: int
    in_flight: int
    failed: int


class Transport(Receiver, abc.ABC):
    """A queue on a broker. Get one from `open_transport`."""

    def __init__(self, serializer: Serializer, max_message_size: int) -> None:
        self.serializer = serializer
        self.max_message_size = max_message_size

    async def prepare(self) -> None:
        """Check all that consuming needs, and take no message. The first `get` does it too."""
        await trio.lowlevel.checkpoint()

    # For producers

    async def send(
        self,
        message: object,
        *,
        key: Key = None,
        delay: Delay = 0,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Return the id of `message`, once the broker has it. If this is cancelled, it may have it.

        Messages with the same `key` are handled in order. One with a `delay`, or a time `at` which
        it is due, joins that order then. A time in the past means now.
        """
        [id] = await self.send_many([message], key=key, delay=delay, at=at, headers=headers)
        return id

    async def send_many(
        self,
        messages: Iterable[Any],
        *,
        key: Key | Callable[[Any], Key] = None,
        delay: Delay = 0,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Like `send`, in few trips. If one message cannot be encoded, none is sent.

        If the broker fails or refuses a message, others may have been sent.
        `key` may be a function of the message.
        """
        seconds = seconds_until(delay, at)
        return await self.publish(
            encode_all(self.serializer, messages, key, headers), delay=seconds
        )

    async def publish(self, batch: Sequence[Outgoing], *, delay: Delay = 0) -> list[str]:
        """Send messages that are already encoded. Returns their ids."""
        delay = seconds_until(delay)
        with self._sending(batch):
            await self._publish(batch := stamped(batch), delay)
        return ids_of(batch)

    def publish_blocking(
        self, batch: Sequence[Outgoing], delay: float, deadline: float, in_trio: InTrio
    ) -> list[str] | None:
        """A quicker `publish` for one thread outside Trio, or `None` if it has not tried one.

        It ends by `deadline`, on the clock of `time.monotonic`.
        """
        return None

    async def forward(self, batch: Sequence[Outgoing]) -> None:
        """Pass on messages that were sent before, and add nothing to them, not even a trace."""
        require_size(batch, self.max_message_size)
        await self._publish(batch, 0)

    def table(self) -> QueueTable | None:
        """For `send(connection=)`, if the queue is in a SQL database."""
        return None

    def _sending(self, batch: Sequence[Outgoing]) -> AbstractContextManager[object]:
        require_size(batch, self.max_message_size)
        return sending_span(self.attributes, len(batch))

    @abc.abstractmethod
    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None: ...

    # For operators

    @abc.abstractmethod
    async def statistics(self) -> TransportStatistics:
        """Count the queue's messages, whoever holds them."""

    @abc.abstractmethod
    def open_failed(
        self, ids: Collection[str] | None = None
    ) -> AbstractAsyncContextManager[FailedStore]:
        """Go through the failed store, or through those of `ids` that are in it, page by page."""

    async def list_failed(self, ids: Collection[str] | None = None) -> list[FailedMessage]:
        """The parked messages, all in memory. For a large store, use `open_failed`."""
        async with self.open_failed(ids) as store:
            return [message async for page in store for message in page]

    async def requeue_failed(self, ids: Collection[str] | None) -> int:
        """Requeue the parked messages with these ids (`None`: all). Returns how many."""
        async with self.open_failed(ids) as store:
            return sum([await store.requeue(page) async for page in store])

    async def remove_failed(self, ids: Collection[str] | None) -> int:
        """Delete the parked messages with these ids (`None`: all). Returns how many."""
        async with self.open_failed(ids) as store:
            return sum([await store.remove(page) async for page in store])


def encode_all(
    serializer: Serializer,
    messages: Iterable[Any],
    key: Key | Callable[[Any], Key],
    headers: Mapping[str, str] | None,
) -> list[Outgoing]:
    extra, batch = _checked(headers or {}), []
    for message in messages:
        if isinstance(message, Tombstone):
            batch.append(Outgoing(None, extra, encode_key(message.key)))
            continue
        body, own = serializer.encode(message)
        its_key = key(message) if callable(key) else key
        batch.append(Outgoing(body, {**own, **extra} if extra else own, encode_key(its_key)))
    return batch


def stamped(batch: Sequence[Outgoing]) -> list[Outgoing]:
    """Copies that each have an id, a time and the current trace."""
    carrier, now, ids = trace_headers(), time.time(), secrets.token_hex(16 * len(batch))
    return [
        Outgoing(
            each.body,
            {**carrier, **each.headers} if carrier else each.headers,
            each.key,
            each.message_id or ids[32 * n : 32 * n + 32],
            each.sent_at or now,
        )
        for n, each in enumerate(batch)
    ]


def ids_of(batch: Sequence[Outgoing]) -> list[str]:
    return [str(each.message_id) for each in batch]


def require_size(batch: Sequence[Outgoing], limit: int) -> None:
    for outgoing in batch:
        if outgoing.body is not None and len(outgoing.body) > limit:
            raise too_large(outgoing.body, limit)


def too_large(body: bytes, limit: int) -> MessageError:
    return TooLargeError(f"the message is {len(body)} bytes, over the max_message_size of {limit}")


def id_set(ids: Collection[str]) -> set[str]:
    """`ids` as a set. A bare "12" would otherwise mean messages 1 and 2."""
    if isinstance(ids, str):
        raise TypeError(f"expected a list of ids, such as [{ids!r}]")
    return {str(id) for id in ids}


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
