"""A handler's optional second argument."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, cast

import trio
from typing_extensions import TypeVar

from .._bridge.turns import let_tasks_finish
from ..messenger.envelope import Envelope
from ..messenger.transport import Key
from .sending import Sender

S = TypeVar("S", default=Any)


class HandlerContext(Generic[S]):
    """What came with the message, and a way to send. `HandlerContext[Pool]` types `state`."""

    __slots__ = ("_sender", "envelopes", "state", "unconfirmed")

    def __init__(self, envelopes: Sequence[Envelope], state: S, sender: Sender) -> None:
        #: One for each message of a batch.
        self.envelopes = envelopes
        #: The lifespan's value.
        self.state = state
        #: Sends that have not returned. The message is not acked while there are any.
        self.unconfirmed = 0
        self._sender = sender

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
        delay: float = 0,
        headers: Mapping[str, str] | None = None,
    ) -> Awaitable[None]:
        """Send to the endpoint `to`, and wait until its broker has the message.

        In an async handler, await it. In a plain `def` handler, just call it: it blocks.
        """
        send = partial(self._sender.send, message, to=to, key=key, delay=delay, headers=headers)
        if not trio.lowlevel.in_trio_task():
            return cast(Awaitable[None], trio.from_thread.run(_for_thread, send))
        self.unconfirmed += 1
        return self._confirm(send)

    async def _confirm(self, send: Callable[[], Awaitable[None]]) -> None:
        try:
            await send()
        finally:
            self.unconfirmed -= 1


async def _for_thread(send: Callable[[], Awaitable[None]]) -> None:
    await send()
    await let_tasks_finish()
