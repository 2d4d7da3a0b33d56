"""The inside of an actor: its mailbox, the message in hand, and its children."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, TypeAlias, TypeVar

import trio

from .._util.checks import require
from .batches import BatchLoop
from .loops import Loop, MessageLoop, Reader, current_loop
from .mailbox import Mailbox
from .parcel import Parcel, Question
from .ref import ActorRef
from .supervision import Supervision

if TYPE_CHECKING:
    from .cell import Cell
    from .system import ActorSystem

M = TypeVar("M")
N = TypeVar("N")


class ActorContext(Generic[M]):
    """What an actor's function is given. `async for message in ctx` reads its mailbox.

    A message is handled when the loop comes round for the next one. It has failed if the
    function raises, or if the loop is left or cancelled with the message in hand. Several tasks
    may each run a loop, to handle messages side by side.
    """

    __slots__ = ("_cell", "nursery")

    def __init__(self, cell: Cell, nursery: trio.Nursery) -> None:
        self._cell = cell
        #: For background tasks. They are cancelled when this run of the actor ends.
        self.nursery = nursery

    @property
    def self(self) -> ActorRef[M]:
        return self._cell.ref

    @property
    def system(self) -> ActorSystem:
        return self._cell.system

    @property
    def parcels(self) -> list[Parcel]:
        """The parcels that the messages in hand came in. A plain message has none."""
        return [item for item in self._holding_loop("parcels").hand if isinstance(item, Parcel)]

    def __aiter__(self) -> AsyncIterator[M]:
        return Reader(MessageLoop(self._cell))

    def batches(self, max_size: int, max_wait: float) -> AsyncIterator[list[M]]:
        """Read lists of up to `max_size` messages, waiting `max_wait` seconds after the first.

        A list is handled or fails as a whole. Once the actor or the system is stopping, it does
        not wait. If the wait is cancelled, the messages gathered so far are not lost.
        """
        require("max_size", max_size, at_least=1, whole=True)
        require("max_wait", max_wait)
        return Reader(BatchLoop(self._cell, max_size, max_wait))

    def spawn(
        self,
        behavior: Behavior[N],
        *args: Any,
        name: str | None = None,
        mailbox: Mailbox | None = None,
        supervision: Supervision | None = None,
    ) -> ActorRef[N]:
        """Start `behavior(ctx, *args)` as a child, which ends with this run of the actor."""
        return self._cell.spawn(self.nursery, behavior, args, name, mailbox, supervision)

    def reply(self, value: object) -> None:
        """Answer the `ask` in hand. If nobody asked, the value goes to dead letters."""
        for item in self._holding_loop("reply()").hand:
            if isinstance(item, Question):
                item.reply(value)
            else:
                self.system.dead_letters.offer(value)

    async def forward(self, ref: ActorRef[M]) -> None:
        """Pass the message in hand on, with its ack and its reply address.

        If this is cancelled, the message is still in hand.
        """
        loop = self._holding_loop("forward()")
        if not isinstance(ref, ActorRef):
            raise TypeError(
                f"only an actor can take over a message's outcome, and {ref!r} is none; "
                "use `await target.tell(message)`"
            )
        while loop.hand:
            # Let go first: the other actor may be done with it before this task runs again.
            item = loop.hand.pop(0)
            try:
                if not isinstance(item, Parcel) or item.forwarded(ref):
                    await ref.tell(item)
            except BaseException:
                loop.hand.insert(0, item)
                raise

    def fail(self, error: BaseException) -> None:
        """Fail the message in hand, and carry on without a restart."""
        self._holding_loop("fail()").fail(error)

    def release(self) -> None:
        """Give the message in hand up as unfinished: a broker's goes back with no attempt used."""
        self._holding_loop("release()").fail(None)

    def stop(self) -> None:
        """End the loop after this message. What is left in the mailbox is not handled."""
        self._cell.halt()

    def _holding_loop(self, what: str) -> Loop:
        loop, loops = current_loop.get(), self._cell.loops
        if loop not in loops and len(loops) == 1:  # called from a task older than the loop
            (loop,) = loops
        if loop is None or loop not in loops or not loop.hand:
            raise RuntimeError(
                f"ctx.{what} needs a message in hand: use it inside `async for message in ctx`, "
                "before the message is forwarded or failed"
            )
        return loop


#: An actor's function: `async def behavior(ctx: ActorContext[M], *args) -> None`.
Behavior: TypeAlias = Callable[Concatenate[ActorContext[M], ...], Awaitable[object]]
