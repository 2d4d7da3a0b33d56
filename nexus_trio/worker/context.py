"""A handler's optional second argument."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Unpack, cast

import attrs
import sniffio
import trio
from typing_extensions import TypeVar

from .._bridge.hosted import HostedLoop
from .._bridge.turns import let_tasks_finish, out_of_turn
from .._util.errors import ConfigurationError
from ..messenger.asks import ASK_SECONDS
from ..messenger.envelope import Envelope
from ..messenger.sends import MessageOptions, SendOptions
from .own_asks import Answerer, OwnAsks
from .sending import Sender
from .transactions.drivers import Operation, is_async, perform
from .transactions.once import OnceKey, Records

S = TypeVar("S", default=Any)
T = TypeVar("T")


@attrs.frozen
class Services:
    """What the calls of one handler send and record with."""

    sender: Sender
    #: The headers to copy from the message in hand, in lower case.
    carried: Collection[str]
    records: Records
    handler: Answerer
    own_asks: OwnAsks
    token: trio.lowlevel.TrioToken
    host: HostedLoop | None
    #: If not, the handler has a thread that Trio knows.
    is_async: bool


class HandlerContext(Generic[S]):
    """What came with the message, and a way to send. `HandlerContext[Pool]` types `state`."""

    __slots__ = ("_recorded", "_services", "_unconfirmed", "envelopes", "state")

    def __init__(self, envelopes: Sequence[Envelope], state: S, services: Services) -> None:
        #: One for each message of a batch.
        self.envelopes = envelopes
        #: The lifespan's value.
        self.state = state
        self._services = services
        self._recorded: set[str] | None = None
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
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> Awaitable[str | None]:
        """Send to the endpoint `to`, and give the message's id once its broker has it.

        In an async handler, await it. In a plain `def` handler, just call it: it blocks.
        With your database `connection`, it is queued if and only if that transaction commits.
        It gives `None`, and queues nothing, if its `unique` value was sent lately.
        """
        sender = self._services.sender
        if self._services.carried:
            options["headers"] = self._with_carried(options.get("headers") or {})
        if connection is not None:
            return self._perform(connection, sender.inserting(message, to, options))
        send = partial(sender.send, message, to=to, **options)
        if (sending := self._on_trio(send)) is not None:
            return sending
        return cast(Awaitable[str], self._done(self._from_thread(partial(_then_settle, send))))

    def ask(
        self,
        message: object,
        *,
        reply: Any = Any,
        timeout: float = ASK_SECONDS,
        to: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> Any:
        """Send `message`, and give what its handler returns, decoded as the type `reply`.

        It raises `AskError` if the message is parked, `TimeoutError` after `timeout` seconds, and
        `DeadlockError` if this call is in the way of its own reply. It is awaited where `send` is.
        """
        services, sender = self._services, self._services.sender
        options["headers"] = self._with_carried(options.get("headers") or {})

        async def ask() -> Any:
            question = sender.question(message, reply, timeout, to, options)
            async with services.own_asks.waiting(services.handler, self.envelopes, question):
                return await sender.answer_to(question)

        if (asking := self._on_trio(ask)) is not None:
            return asking
        return self._from_thread(ask if services.is_async else partial(_out_of_turn, ask))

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
        return self._perform(connection, record)

    def require_confirmed(self) -> None:
        """The worker calls this when the handler returns, so that no send is lost."""
        if self._unconfirmed:
            raise RuntimeError(
                "the handler returned before a ctx.send, ctx.ask or ctx.once had finished; "
                "await each of them, as in `await ctx.send(...)`"
            )

    def _on_trio(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T] | None:
        """`None` if the caller is in a thread, and so cannot await."""
        services = self._services
        if services.host is not None and services.host.is_current():
            work = partial(services.host.call_trio, work)
        elif not trio.lowlevel.in_trio_task():
            return None
        elif trio.lowlevel.current_trio_token() is not services.token:
            raise ConfigurationError(
                "ctx.send cannot be used inside another trio.run; make the handler `async def`"
            )
        self._unconfirmed += 1
        return self._confirm(work)

    def _from_thread(self, work: Callable[[], Awaitable[T]]) -> T:
        services = self._services
        token = services.token if services.host and services.is_async else None
        return trio.from_thread.run(work, trio_token=token)

    def _done(self, result: Any) -> Any:
        """The result of work that has blocked, in a form that its caller may await."""
        if result is not None:
            return _Sent(result)
        return _Nothing() if _a_loop_runs() else None

    def _perform(self, connection: object, operation: Operation[T]) -> Awaitable[T]:
        """On a blocking connection it is done at once, awaited or not."""
        work: Callable[[], Any] = partial(perform, connection, operation)
        if not is_async(connection):
            return cast(Awaitable[T], self._done(work()))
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


async def _then_settle(work: Callable[[], Awaitable[T]]) -> T:
    result = await work()
    await let_tasks_finish()
    return result


async def _out_of_turn(work: Callable[[], Awaitable[T]]) -> T:
    async with out_of_turn():
        return await work()


def _a_loop_runs() -> bool:
    try:
        return bool(sniffio.current_async_library())
    except sniffio.AsyncLibraryNotFoundError:
        return False


class _Nothing:
    """`None`, for async code to await."""

    def __bool__(self) -> bool:
        return False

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
