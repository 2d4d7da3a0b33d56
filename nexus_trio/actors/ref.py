"""The outside of an actor: how to send to it and how to stop it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .errors import DeadlockError
from .loops import current_loop
from .mailbox import EnqueueResult, Overflow
from .parcel import Mark, Parcel, Question
from .snapshots import ActorStatistics

if TYPE_CHECKING:
    from .cell import Cell

M = TypeVar("M", contravariant=True)

# Looking a member up costs more than a global does.
_ACCEPTED, _DROPPED = EnqueueResult.ACCEPTED, EnqueueResult.DROPPED


class ActorRef(Generic[M]):
    """The address of an actor. It stays the same when the actor restarts."""

    __slots__ = ("_cell", "path")

    def __init__(self, cell: Cell, path: str) -> None:
        self._cell = cell
        self.path = path

    def __repr__(self) -> str:
        return f"<ActorRef {self.path}>"

    async def tell(self, message: M) -> None:
        """Send `message`, waiting for room. To a stopped actor it goes to dead letters.

        If this is cancelled, the message was not sent. It always notices cancellation, but
        while there is room it lets other tasks run only about once a millisecond.
        """
        cell = self._cell
        pacer = cell.pacer
        if pacer.now() >= pacer.ends:
            await pacer.pause()
        else:
            await checkpoint_if_cancelled()
        if not cell.stopping or cell.accepts_late_message():
            try:
                return cell.sender.send_nowait(message)
            except trio.WouldBlock:
                pass
        return await self._send_when_there_is_room(message)

    def offer(self, message: M) -> EnqueueResult:
        """Send `message` if there is room now. A dropped message goes to dead letters."""
        result = self.deliver(message)
        if result is _DROPPED:
            self._cell.bury(message)
        return result

    async def ask(self, message: M) -> Any:
        """Send `message` and return what the actor passes to `ctx.reply`.

        Raises `AskError` if the actor fails, stops or moves on without replying. For a time
        limit, use a cancel scope: it ends the wait, but a message once sent is still handled.
        """
        if self._cell.needs_current_task():
            raise DeadlockError(
                f"{self.path} asked itself, and cannot answer while it waits; "
                "call a function, or use `await ctx.self.tell(message)`"
            )
        loop = current_loop.get()
        question = Question(message, self.path, retried=loop is not None and loop.holds_retried())
        await checkpoint_if_cancelled()
        if self.deliver(question) is not _ACCEPTED:
            await self._send_when_there_is_room(question)
        return await question.wait_answered()

    def stop(self) -> None:
        """Have the actor handle what is in its mailbox, and then end. Needs no room in it."""
        self._cell.stop()

    async def wait_stopped(self) -> None:
        """Wait until the actor and its children have ended."""
        if self._cell.needs_current_task() or self._cell.task is trio.lowlevel.current_task():
            raise DeadlockError(f"{self.path} waited for its own end; call ctx.stop() instead")
        await self._cell.stopped.wait()

    def statistics(self) -> ActorStatistics:
        return self._cell.statistics()

    # The rest is for senders that keep their messages, such as a ReceiverActor.

    def deliver(self, item: M | Parcel) -> EnqueueResult:
        """Like `offer`, but it takes parcels too, and whatever it refuses stays with the caller."""
        cell = self._cell
        if cell.stopping and not cell.accepts_late_message():
            return EnqueueResult.DROPPED
        try:
            cell.sender.send_nowait(item)
        except trio.WouldBlock:
            drops = cell.mailbox.overflow is Overflow.DROP
            return EnqueueResult.DROPPED if drops else EnqueueResult.BACKPRESSURED
        return _ACCEPTED

    def call_when_room(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the actor next takes a message or stops."""
        if callback not in self._cell.room_callbacks:
            self._cell.room_callbacks.append(callback)

    def call_when_slots_grow(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the actor next opens a loop."""
        if callback not in self._cell.slot_watchers:
            self._cell.slot_watchers += (callback,)

    def flush(self) -> None:
        """Say that no more is coming for now, so that a batch does not wait to fill up."""
        if self._cell.gathering is not None:
            self.deliver(Mark(True))

    def nudge(self) -> None:
        """Say that the parcels in the batch being gathered may have new `followers`."""
        if self._cell.gathering is not None:
            self.deliver(Mark(False))

    @property
    def accepting(self) -> bool:
        """False from the moment that the actor begins to stop."""
        return not self._cell.stopping

    @property
    def slots(self) -> int:
        """How many messages the actor's loops can have in hand at once."""
        return self._cell.slots

    @property
    def behavior(self) -> object:
        """The callable that the actor runs."""
        return self._cell.behavior

    async def _send_when_there_is_room(self, item: object) -> None:
        """The slow half of sending, for an item that has just been refused."""
        cell = self._cell
        if cell.stopping and not cell.accepts_late_message():
            cell.strand(item)
        elif cell.mailbox.overflow is Overflow.DROP and not (
            isinstance(item, Parcel) and item.kept
        ):
            if isinstance(item, Question):
                item.dropped()
            cell.bury(item)
        elif cell.needs_current_task():
            raise DeadlockError(
                f"{self.path} waited for room in its own full mailbox; "
                "use ctx.self.offer(message), or a larger Mailbox(capacity=...)"
            )
        else:
            try:
                await cell.sender.send(item)
            except trio.ClosedResourceError:
                cell.strand(item)
            cell.pacer.begin_slice()
