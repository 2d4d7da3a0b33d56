"""A handler's optional second argument."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic

import attrs
import sniffio
import trio
from typing_extensions import TypeVar

from .._bridge.hosted import HostedLoop
from .._bridge.turns import let_tasks_finish
from .._util.errors import ConfigurationError
from ..messenger.delays import Delay
from ..messenger.envelope import Envelope
from ..messenger.transport import Key
from .sending import Sender
from .transactions.drivers import Operation, is_async, perform
from .transactions.once import OnceKey, Records
from .transactions.sends import WriteLock

S = TypeVar("S", default=Any)
T = TypeVar("T")


@attrs.frozen
class Services:
    """What the calls of one handler send and record with."""

    sender: Sender
    #: The headers to copy from the message in hand, in lower case.
    carried: Collection[str]
    records: Records
    token: trio.lowlevel.TrioToken
    host: HostedLoop | None
    #: If not, the handler has a thread that Trio knows.
    is_async: bool


class HandlerContext(Generic[S]):
    """What came with the message, and a way to send. `HandlerContext[Pool]` types `state`."""

    __slots__ = ("_lock", "_recorded", "_services", "_unconfirmed", "envelopes", "state")

    def __init__(self, envelopes: Sequence[Envelope], state: S, services: Services) -> None:
        #: One for each message of a batch.
        self.envelopes = envelopes
        #: The lifespan's value.
        self.state = state
        self._services = services
        self._recorded: set[str] | None = None
        self._lock: WriteLock | None = None
        self._unconfirmed = 0

    @property
    def envelope(self) -> Envelope:
        """The message's envelope; of a batch, the first message's."""
        return self.envelopes[0]

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. It survives recycles."""
        return self.envelope.delivery.attempts + 1

    def send(
        self,
        message: object,
        *,
        to: str | None = None,
        key: Key = None,
        delay: Delay = 0,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
        connection: object = None,
    ) -> Awaitable[str]:
        """Send to the endpoint `to`, and give the message's id once its broker has it.

        In an async handler, await it. In a plain `def` handler, just call it: it blocks.
        With your database `connection`, it is queued if and only if that transaction commits.
        """
        services, headers = self._services, self._with_carried(headers or {})
        if connection is not None:
            insert = services.sender.inserting(message, to, key, delay, at, headers)
            return self._perform(connection, insert, _Sent)
        send: Callable[[], Awaitable[str]] = partial(
            services.sender.send, message, to=to, key=key, delay=delay, at=at, headers=headers
        )
        if self._lock is not None:
            send = partial(self._lock.send_when_free, services.sender.table_for(message, to), send)
        if services.host is not None and services.host.is_current():
            send = partial(services.host.call_trio, send)
        elif not trio.lowlevel.in_trio_task():
            token = services.token if services.host and services.is_async else None
            return _Sent(trio.from_thread.run(_for_thread, send, trio_token=token))
        elif trio.lowlevel.current_trio_token() is not services.token:
            raise ConfigurationError(
                "ctx.send cannot be used inside another trio.run; make the handler `async def`"
            )
        self._unconfirmed += 1
        return self._confirm(send)

    def once(self, connection: object, key: OnceKey = None) -> Awaitable[None]:
        """Record this message, or `key`, for this handler in the transaction on `connection`.

        If a committed transaction already did, this raises `AlreadyHandledError`. Let that pass:
        the transaction rolls back, and the message is acked. A batch records each of its messages,
        and its `key` is a function of one. It is awaited where `send` is.
        """
        records = self._services.records
        ids = records.ids_for(self.envelopes, key)
        self._recorded = self._recorded or set()
        record = partial(records.record, ids, self._recorded)
        return self._perform(connection, record, lambda _: _Recorded())

    def require_confirmed(self) -> None:
        """The worker calls this when the handler returns, so that no send is lost."""
        if self._unconfirmed:
            raise RuntimeError(
                "the handler returned before its send or its record was made: "
                "`await ctx.send(...)` and `await ctx.once(...)`"
            )

    def _perform(
        self, connection: object, operation: Operation[T], done: Callable[[T], Awaitable[T]]
    ) -> Awaitable[T]:
        """On a blocking connection it is done at once, awaited or not."""
        self._lock = self._lock or WriteLock()
        work: Callable[[], Any] = partial(perform, connection, partial(self._lock.take, operation))
        if not is_async(connection):
            return done(work())
        if not self._services.is_async and not _a_loop_runs():
            raise ConfigurationError(
                "an async connection cannot be used in a plain `def` handler; make it `async def`"
            )
        self._unconfirmed += 1
        return self._confirm(work)

    async def _confirm(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        finally:
            self._unconfirmed -= 1

    def _with_carried(self, given: Mapping[str, str]) -> Mapping[str, str]:
        """Of a batch, only what all its messages have alike: nobody knows which one this is for."""
        if not (names := set(self._services.carried) - {str(name).lower() for name in given}):
            return given
        each = (
            {(n, v) for n, v in e.delivery.headers.items() if n.lower() in names and type(v) is str}
            for e in self.envelopes
        )
        return {**dict(set.intersection(*each)), **given}


async def _for_thread(send: Callable[[], Awaitable[str]]) -> str:
    id = await send()
    await let_tasks_finish()
    return id


def _a_loop_runs() -> bool:
    try:
        return bool(sniffio.current_async_library())
    except sniffio.AsyncLibraryNotFoundError:
        return False


class _Recorded:
    """What `once` gives for a blocking connection."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _Sent(str, Coroutine[None, None, str]):
    """The id from a blocking `send`. Code under `asyncio.run` may await it, and need not."""

    __slots__ = ()

    def __await__(self) -> Generator[None, None, str]:
        yield from ()
        return str(self)

    def send(self, value: None) -> None:
        raise StopIteration(str(self))

    def throw(self, error: Any, *_: Any) -> None:
        raise error

    def close(self) -> None:
        """There is nothing to end."""
