"""A handler's optional second argument."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic

import attrs
import trio
from typing_extensions import TypeVar

from .._bridge.hosted import HostedLoop
from .._bridge.turns import let_tasks_finish
from .._util.errors import ConfigurationError
from ..messenger.delays import Delay
from ..messenger.envelope import Envelope
from ..messenger.transport import Key
from .sending import Sender

S = TypeVar("S", default=Any)


@attrs.frozen
class Sending:
    """How one handler's sends reach Trio."""

    sender: Sender
    #: The headers to copy from the message in hand, in lower case.
    carried: Collection[str]
    token: trio.lowlevel.TrioToken
    host: HostedLoop | None
    #: If not, the handler has a thread that Trio knows.
    is_async: bool


class HandlerContext(Generic[S]):
    """What came with the message, and a way to send. `HandlerContext[Pool]` types `state`."""

    __slots__ = ("_sending", "_unconfirmed", "envelopes", "state")

    def __init__(self, envelopes: Sequence[Envelope], state: S, sending: Sending) -> None:
        #: One for each message of a batch.
        self.envelopes = envelopes
        #: The lifespan's value.
        self.state = state
        self._sending = sending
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
    ) -> Awaitable[str]:
        """Send to the endpoint `to`, and give the message's id once its broker has it.

        In an async handler, await it. In a plain `def` handler, just call it: it blocks.
        """
        sending, headers = self._sending, self._with_carried(headers or {})
        send: Callable[[], Awaitable[str]] = partial(
            sending.sender.send, message, to=to, key=key, delay=delay, at=at, headers=headers
        )
        if sending.host is not None and sending.host.is_current():
            send = partial(sending.host.call_trio, send)
        elif not trio.lowlevel.in_trio_task():
            token = sending.token if sending.host and sending.is_async else None
            return _Sent(trio.from_thread.run(_for_thread, send, trio_token=token))
        elif trio.lowlevel.current_trio_token() is not sending.token:
            raise ConfigurationError(
                "ctx.send cannot be used inside another trio.run; make the handler `async def`"
            )
        self._unconfirmed += 1
        return self._confirm(send)

    def require_confirmed(self) -> None:
        """The worker calls this when the handler returns, so that no send is lost."""
        if self._unconfirmed:
            raise RuntimeError("the handler returned before its send did: `await ctx.send(...)`")

    async def _confirm(self, send: Callable[[], Awaitable[str]]) -> str:
        try:
            return await send()
        finally:
            self._unconfirmed -= 1

    def _with_carried(self, given: Mapping[str, str]) -> Mapping[str, str]:
        """Of a batch, only what all its messages have alike: nobody knows which one this is for."""
        if not (names := set(self._sending.carried) - {str(name).lower() for name in given}):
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
