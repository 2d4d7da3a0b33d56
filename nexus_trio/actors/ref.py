"""The outside of an actor: how to send to it and how to stop it."""

from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .cell import Cell
from .errors import DeadlockError
from .hands import current_hand
from .inbox import Inbox, Tracked
from .mailbox import EnqueueResult, Overflow
from .question import Question
from .snapshots import ActorStatistics

M = TypeVar("M", contravariant=True)

# Looking a member up costs more than a global does.
_ACCEPTED, _DROPPED = EnqueueResult.ACCEPTED, EnqueueResult.DROPPED


class ActorRef(Generic[M]):
    """The address of an actor. It stays the same when the actor restarts."""

    __slots__ = ("_cell", "_inbox", "path")

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._inbox = cell.inbox
        self.path = cell.inbox.path

    def __repr__(self) -> str:
        return f"<ActorRef {self.path}>"

    async def tell(self, message: M) -> None:
        """Send `message`, waiting for room. To a stopped actor it goes to dead letters.

        If this is cancelled, the message was not sent. It always notices cancellation, but
        while there is room it lets other tasks run only about once a millisecond.
        """
        inbox = self._inbox
        pacer = inbox.pacer
        if pacer.now() >= pacer.ends:
            await pacer.pause()
        else:
            await checkpoint_if_cancelled()
        if inbox.accepting or inbox.admits():
            try:
                return inbox.sender.send_nowait(message)
            except trio.WouldBlock:
                pass
        return await self._send_when_there_is_room(message)

    def offer(self, message: M) -> EnqueueResult:
        """Send `message` if there is room now. A dropped message goes to dead letters."""
        result = self._inbox.deliver(message)
        if result is _DROPPED:
            self._inbox.discard(message)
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
        hand = current_hand.get()
        limited = hand is not None and hand.failures_limited
        question = Question(message, self.path, failures_limited=limited)
        await checkpoint_if_cancelled()
        if self._inbox.deliver(question) is not _ACCEPTED:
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

    @property
    def accepting(self) -> bool:
        """False from the moment that the actor begins to stop."""
        return self._inbox.accepting

    async def _send_when_there_is_room(self, item: object) -> None:
        """The slow half of sending, for an item that has just been refused."""
        inbox = self._inbox
        kept = isinstance(item, Tracked) and item.kept
        if not inbox.admits():
            inbox.turn_away(item)
        elif inbox.settings.overflow is Overflow.DROP and not kept:
            if isinstance(item, Question):
                item.refuse("has a full mailbox, and dropped the message")
            inbox.discard(item)
        elif self._cell.needs_current_task():
            raise DeadlockError(
                f"{self.path} waited for room in its own full mailbox; "
                "use ctx.self.offer(message), or a larger Mailbox(capacity=...)"
            )
        else:
            try:
                await inbox.sender.send(item)
            except trio.ClosedResourceError:
                inbox.turn_away(item)
            inbox.pacer.begin_slice()


def inbox_of(ref: ActorRef[Any]) -> Inbox:
    """For a message source, which needs more than `tell` and `offer`."""
    return ref._inbox
