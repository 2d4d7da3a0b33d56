"""An actor's mailbox at run time, and the interface through which a message source feeds it.

A *source* is a sender that wants to know how each of its messages ended. It wraps them in
`Tracked`, passes them to `Inbox.deliver`, and is called back through `Source`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import trio
from opentelemetry.context import Context

from .dead_letters import DeadLetters
from .mailbox import EnqueueResult, Mailbox, Overflow
from .pacer import Pacer

T = TypeVar("T", bound="Tracked")

_ACCEPTED = EnqueueResult.ACCEPTED  # looking a member up costs more than a global does


class Tracked:
    """A message from a source. The actor sees only `message`."""

    __slots__ = ()

    message: Any
    source: Source[Any]
    #: The trace context to handle the message in.
    context: Context | None
    #: Whether the source keeps the message. If not, one that is not handled is a dead letter.
    kept = False
    #: Whether the source limits how often it can fail, so that it uses up none of the restarts.
    failures_limited = False
    #: If set, it shares a batch only with messages that have the same, and with no more than that.
    max_batch: int | None = None


class PlainTracked(Tracked):
    __slots__ = ("context", "message", "source")

    def __init__(self, message: Any, source: Source[Any], context: Context | None = None) -> None:
        self.message = message
        self.source = source
        self.context = context


class Source(Generic[T]):
    """A loop calls `start`, and then one of `handled`, `failed`, `unfinished` and `forwarded`."""

    def start(self, item: T) -> bool:
        """Whether the actor may have the message. A batch that had to wait asks once more."""
        return True

    def may_begin(self, item: T) -> bool:
        """Whether work may still begin, some time after `start`. Any thread may ask."""
        return True

    def may_follow(self, item: T) -> bool:
        """Whether it may be taken ahead, to begin right after another. Any thread may ask."""
        return item.max_batch is None

    def put_back(self, item: T) -> bool:
        """Undo `start`, since no work has begun. Return false to keep it out of the mailbox."""
        return True

    def reply(self, item: T, value: object) -> bool:
        """Whether the message's sender waits for a reply, and is to get this one."""
        return False

    def handled(self, item: T) -> None:
        """The loop came round for the next message."""

    def failed(self, item: T, error: BaseException, in_hand: int) -> None:
        """The actor raised `error`, or passed it to `ctx.fail`, with so many messages in hand."""

    def unfinished(self, item: T) -> None:
        """`ctx.release`, a shutdown or another actor's failure cut the handling off."""

    def forwarded(self, item: T, to: Inbox) -> bool:
        """Another actor will `start` it in turn. Return false to take it back instead."""
        return True

    def undelivered(self, item: T, at: Inbox) -> None:
        """The actor stopped without taking the message."""

    def companions(self, item: T, room: int) -> Sequence[T]:
        """Start up to `room` more messages, to go in the batch that `item` is in."""
        return ()


class Inbox:
    """The memory channel that an actor reads. It outlives the actor's restarts."""

    __slots__ = (
        "_admits_late", "_slot_watchers", "accepting", "batch_turn", "batch_wait", "dead_letters",
        "flushed", "pacer", "path", "put_back", "read_by", "receiver", "room_watchers", "sender",
        "settings", "slots",
    )  # fmt: skip

    def __init__(
        self, path: str, settings: Mailbox, dead_letters: DeadLetters, pacer: Pacer, read_by: object
    ) -> None:
        self.path = path
        self.settings = settings
        self.dead_letters = dead_letters
        self.pacer = pacer
        #: The actor's behavior.
        self.read_by = read_by
        self.sender, self.receiver = trio.open_memory_channel[Any](settings.capacity)
        self.put_back: list[Any] = []  # read before the channel, from the end
        #: False from the moment that the actor begins to stop.
        self.accepting = True
        #: How many messages the actor's loops can have in hand at once.
        self.slots = 0
        self.room_watchers: tuple[Callable[[], None], ...] = ()
        self._slot_watchers: tuple[Callable[[], None], ...] = ()
        self._admits_late: Callable[[], bool] = bool
        #: Batch loops fill their batches in turn, so that the batches come full.
        self.batch_turn: trio.Lock | None = None
        #: Around the wait of the batch that is being filled.
        self.batch_wait: trio.CancelScope | None = None
        #: Nothing has been delivered since the last `flush`.
        self.flushed = False

    # For sources

    def deliver(self, item: object) -> EnqueueResult:
        """Add a message if there is room now. Whatever is refused stays with the caller."""
        if not self.accepting and not self._admits_late():
            return EnqueueResult.DROPPED
        try:
            self.sender.send_nowait(item)
        except trio.WouldBlock:
            drops = self.settings.overflow is Overflow.DROP
            return EnqueueResult.DROPPED if drops else EnqueueResult.BACKPRESSURED
        self.flushed = False
        return _ACCEPTED

    def withdraw(self, unwanted: Callable[[object], bool]) -> None:
        """Take messages out again, so that they use no room. The others keep their order."""
        if not self.accepting:  # it is being emptied anyway
            return
        wanted = [item for item in self.take_all() if not unwanted(item)]
        # There may be more than fit, since taking one lets a waiting sender in.
        excess = max(len(wanted) - self.settings.capacity, 0)
        self.put_back += reversed(wanted[:excess])
        for item in wanted[excess:]:
            self.sender.send_nowait(item)
        self.announce_room()

    def flush(self) -> None:
        """Say that no more is coming for now, so that a batch does not wait to fill up."""
        self.flushed = True
        self.wake_batch()

    def wake_batch(self) -> None:
        """Have a batch that waits to fill up look again, also for `Source.companions`."""
        if self.batch_wait is not None:
            self.batch_wait.cancel()

    def call_when_room(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the actor next takes a message or stops."""
        if callback not in self.room_watchers:
            self.room_watchers += (callback,)

    def call_when_slots_grow(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the actor next opens a loop."""
        if callback not in self._slot_watchers:
            self._slot_watchers += (callback,)

    # For the actor's own parts

    @property
    def depth(self) -> int:
        return self.receiver.statistics().current_buffer_used + len(self.put_back)

    @property
    def waiting_loops(self) -> int:
        for_turn = self.batch_turn.statistics().tasks_waiting if self.batch_turn else 0
        return self.receiver.statistics().tasks_waiting_receive + for_turn

    def admits(self) -> bool:
        """Whether the calling task may send to it."""
        return self.accepting or self._admits_late()

    def stop_accepting(self, unless: Callable[[], bool]) -> None:
        self.accepting, self._admits_late = False, unless
        self.wake_batch()
        self.announce_room()

    def take_all(self) -> list[Any]:
        items, self.put_back = self.put_back[::-1], []
        while count := self.depth:
            items += [self.receiver.receive_nowait() for _ in range(count)]
        return items

    def return_to_front(self, items: Sequence[Any]) -> None:
        self.put_back += reversed(items)
        # A loop that already waits on the channel would not look here.
        while self.put_back and self.receiver.statistics().tasks_waiting_receive:
            self.sender.send_nowait(self.put_back.pop())

    def add_slots(self, count: int) -> None:
        self.slots += count
        watchers, self._slot_watchers = self._slot_watchers, ()
        for watcher in watchers:
            watcher()

    def announce_room(self) -> None:
        watchers, self.room_watchers = self.room_watchers, ()
        for watcher in watchers:
            watcher()

    def turn_away(self, item: object) -> None:
        """The actor will never take this."""
        if isinstance(item, Tracked):
            item.source.undelivered(item, self)
        self.discard(item)

    def discard(self, item: object) -> None:
        """Send to dead letters, unless the message's source keeps it."""
        if not isinstance(item, Tracked):
            self.dead_letters.offer(item)
        elif not item.kept:
            self.dead_letters.offer(item.message)
