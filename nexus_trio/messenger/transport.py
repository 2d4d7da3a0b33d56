"""What every broker offers: to a receiver, to producers and to operators."""

import abc
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property
from typing import Any, Protocol, TypeAlias, Unpack, cast

import attrs
import trio

from .._util.checks import require
from .._util.errors import ConfigurationError, NexusError
from .._util.logs import Logger
from .delays import Delay, seconds_until
from .envelope import Delivery, Outgoing
from .errors import PurgeError
from .failed import FailedMessage, FailedStore, Failure
from .pauses import Paused, Pauses
from .queued import OnRemoved, QueuedMessage, QueueState
from .replies import Replies
from .scans import PartialResultError, Scan
from .sends import Send, SendOptions, encode_send, ids_of, require_size, stamped
from .serializer import Serializer
from .state import SharedState, Swap, no_state
from .tables import QueueTable
from .tracing import sending_span

logger = Logger("nexus_trio.transports")

MAX_MESSAGE_SIZE = 16 * 2**20
PEEK_BYTES = 64 * 2**20

_PEEK_ORDER: tuple[QueueState, ...] = ("ready", "in-flight", "delayed")

#: Has the transport's own run of Trio await a function, and blocks until that has ended.
InTrio: TypeAlias = Callable[[Callable[[], Awaitable[None]]], None]


@attrs.frozen(kw_only=True)
class Abilities:
    """What a broker can do. A message that cannot wait there waits in the worker."""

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
    #: The most messages to ask for in one `get`. A broker whose calls cost much gains from more.
    max_fetch: int = attrs.field(default=1000, validator=attrs.validators.ge(1))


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
    #: What schedules, unique messages, replies and pauses need. A broker may have none.
    state: SharedState | None = None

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

        A transport may wait longer if it hears of every arrival, or polls that often by itself.
        The wait is often cancelled.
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


#: `None` stands for the messages that name no type.
CountsByType: TypeAlias = dict[str | None, TransportStatistics]


class Transport(Receiver, abc.ABC):
    """A queue on a broker. Get one from `open_transport`."""

    #: What its workers read, named alike on every machine and unlike what other groups read.
    #: `ctx.once` stores these names. They have no host, which a failover may change. A queue in
    #: memory has none, since its name would be the same in every application.
    subscriptions: Sequence[tuple[str, ...]] = ()

    def __init__(self, serializer: Serializer, max_message_size: int) -> None:
        self.serializer = serializer
        self.max_message_size = max_message_size

    async def prepare(self) -> None:
        """Check all that consuming needs, and take no message. The first `get` does it too."""
        await trio.lowlevel.checkpoint()

    # For producers

    async def send(self, message: object, **options: Unpack[SendOptions]) -> str | None:
        """Return the id of `message`, once the broker has it. If this is cancelled, it may have it.

        It returns `None`, and queues nothing, if its `unique` value was sent lately.
        """
        [id] = await self.send_many([message], **options)
        return id

    async def send_many(
        self, messages: Iterable[Any], **options: Unpack[SendOptions]
    ) -> list[str | None]:
        """Like `send`, in few trips. If one message cannot be encoded, none is sent.

        If the broker fails or refuses a message, others may have been sent.
        """
        return await self.send_encoded(encode_send(self.serializer, messages, **options))

    def send_encoded(self, send: Send) -> Awaitable[list[str | None]]:
        """Not `async`, since each coroutine that a send waits in makes it slower."""
        if send.swaps:
            return self._send_one_by_one(send)
        return cast("Awaitable[list[str | None]]", self.publish(send.batch, delay=send.delay))

    async def _send_one_by_one(self, send: Send) -> list[str | None]:
        ids: list[str | None] = []
        for part, swap in send.one_by_one():
            if swap is None:
                ids += await self.publish(part.batch, delay=part.delay)
            else:
                ids += await self.publish_if(swap, part.batch, part.delay) or [None]
        return ids

    async def publish_if(
        self, swap: Swap, batch: Sequence[Outgoing], delay: float = 0
    ) -> list[str]:
        """Send in one atomic step with `swap`. There are no ids if that could not be made."""
        state = self.require_state("a unique message")
        with self._sending(batch):
            is_made = await state.swap(swap, batch := stamped(batch), delay)
        return ids_of(batch) if is_made else []

    def require_state(self, feature: str) -> SharedState:
        if self.state is None:
            raise no_state(feature, self._broker_name)
        return self.state

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.require_state("ask"))

    async def publish(self, batch: Sequence[Outgoing], *, delay: Delay = 0) -> list[str]:
        """Send messages that are already encoded. Returns their ids."""
        delay = seconds_until(delay) if delay != 0 else 0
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
    def _publish(self, batch: Sequence[Outgoing], delay: float) -> Awaitable[None]: ...

    # For operators

    async def pause(self, type: str | None = None) -> Paused:
        """Have workers stop starting messages, or those of one type. Returns what is paused."""
        return await self._pauses().pause(type)

    async def resume(self, type: str | None = None) -> Paused:
        """Undo the pause of one type, or else every pause. Returns what is still paused."""
        return await self._pauses().resume(type)

    async def paused(self) -> Paused:
        return Paused() if self.state is None else await self._pauses().read()

    def _pauses(self) -> Pauses:
        return Pauses(self.require_state("a pause"), self.attributes)

    @abc.abstractmethod
    async def statistics(self) -> TransportStatistics:
        """Count the queue's messages, whoever holds them."""

    # None of these holds up a sender or a worker for long, however large the queue is. A broker
    # that cannot do one without harm raises `ConfigurationError`.
    #
    # Some brokers have to read their messages for an answer. With `scan_seconds` they stop after
    # about that long, and raise `PartialResultError` with what they have found.

    async def statistics_within(self, scan_seconds: float | None) -> TransportStatistics:
        """Like `statistics`. In a partial result, the ready and parked counts may be too high."""
        counts = await self._statistics(scan := Scan(scan_seconds))
        if scan.is_partial:
            raise PartialResultError(counts, scan.read, scan.unread)
        return counts

    async def oldest_age(self) -> float | None:
        """For how many seconds the oldest ready message has waited, since it was sent or fell due.

        It is 0 if none is ready, and `None` if the broker cannot tell.
        """
        await trio.lowlevel.checkpoint()
        return None

    async def statistics_by_type(self, *, scan_seconds: float | None = None) -> CountsByType:
        """The counts of each type that has messages."""
        found = await self._statistics_by_type(scan := Scan(scan_seconds))
        if scan.is_partial:
            read = sum(sum(attrs.astuple(each)) for each in found.values())
            total = sum(attrs.astuple(await self._statistics(Scan(0))))
            raise PartialResultError(found, read, max(total - read, 0))
        return found

    async def peek(
        self,
        *,
        state: QueueState | None = None,
        type: str | None = None,
        limit: int = 20,
        scan_seconds: float | None = None,
    ) -> list[QueuedMessage]:
        """List queued messages, and change nothing.

        Ready ones come first and the oldest first, then those in flight, and then the delayed ones
        by their due time. The list ends early once the bodies in it pass `PEEK_BYTES`.
        """
        if state not in (None, *_PEEK_ORDER):
            raise ConfigurationError(
                f"state must be one of {', '.join(_PEEK_ORDER)}, not {state!r}"
            )
        require("limit", limit, at_least=1, whole=True)
        found: list[QueuedMessage] = []
        scan, states = Scan(scan_seconds), self._states_to_peek() if state is None else [state]
        for each in states:
            room = PEEK_BYTES - sum(len(message.body or b"") for message in found)
            if len(found) < limit and room > 0:
                found += await self._peek(each, type, limit - len(found), room, scan)
        if scan.is_partial:
            counts = attrs.asdict(await self._statistics(Scan(0)))
            total = sum(counts[each.replace("-", "_")] for each in states)
            raise PartialResultError(found, scan.read, max(total - scan.read, 0))
        return found

    async def check_purge(self) -> None:
        """Raise if a purge would do harm now, so that nobody is asked to confirm one in vain."""
        await trio.lowlevel.checkpoint()

    async def purge(self, type: str | None = None) -> int:
        """Delete the ready and the delayed messages, or those of one type. Returns how many.

        Messages in flight and parked ones stay. It goes in steps, and ends even if senders go on.
        If it fails half way it raises `PurgeError`, and if it is cancelled it logs how far it got.
        """
        steps: list[int] = []
        try:
            await self._purge(type, steps.append)
        except BaseException as error:
            if any(steps) and isinstance(error, NexusError):
                raise PurgeError(str(error), sum(steps)) from error
            if any(steps):
                logger.warning("The purge had removed at least %d when it was stopped", sum(steps))
            raise
        return sum(steps)

    async def _statistics(self, scan: Scan) -> TransportStatistics:
        return await self.statistics()

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        raise self._cannot("count messages by type")

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        raise self._cannot("be purged")

    def _states_to_peek(self) -> Sequence[QueueState]:
        """Those that the broker can list."""
        return _PEEK_ORDER

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        """At most `limit`, and no more once their bodies have reached `max_bytes`."""
        raise self._cannot("list its messages")

    def _cannot(self, what: str) -> ConfigurationError:
        return ConfigurationError(f"a queue on {self._broker_name} cannot {what}")

    @property
    def _broker_name(self) -> str:
        return self.attributes.get("messaging.system", "this broker")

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


def id_set(ids: Collection[str]) -> set[str]:
    """`ids` as a set. A bare "12" would otherwise mean messages 1 and 2."""
    if isinstance(ids, str):
        raise TypeError(f"expected a list of ids, such as [{ids!r}]")
    return {str(id) for id in ids}
