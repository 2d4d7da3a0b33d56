"""What each `async for` over a mailbox has in hand, and what becomes of that if it cannot go on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import attrs
import trio
from opentelemetry.context import Context, attach, detach

from .errors import AbandonedError
from .inbox import Inbox, Tracked
from .reporting import Observer

#: The hand of the loop that this task runs, or was started from.
current_hand: ContextVar[Hand | None] = ContextVar("current_hand", default=None)
#: In the trace of a message from `take_ahead`, that message. It is not the first in hand.
taken_ahead: ContextVar[Tracked | None] = ContextVar("taken_ahead", default=None)


@attrs.frozen
class Took:
    """For an observer: `hand` has a new message or batch."""

    hand: Hand


@attrs.frozen
class LetGo:
    """For an observer. `outcome` is handled, failed or unfinished."""

    hand: Hand
    outcome: str
    error: BaseException | None = None


class Hand:
    """The messages that one loop has taken, and has not come round from."""

    __slots__ = ("actor", "items", "left", "size", "task", "trace_token")

    def __init__(self, actor: Hands, size: int) -> None:
        self.actor = actor
        self.size = size
        self.items: list[Any] = []  # plain messages, and tracked ones
        self.task: trio.lowlevel.Task | None = None  # None unless the loop is open
        self.left = False  # its `async for` is over, though it is not closed yet
        self.trace_token: Any = None

    @property
    def messages(self) -> list[Any]:
        return [item.message if isinstance(item, Tracked) else item for item in self.items]

    @property
    def failures_limited(self) -> bool:
        return any(isinstance(item, Tracked) and item.failures_limited for item in self.items)

    def open(self) -> None:
        task, previous = trio.lowlevel.current_task(), current_hand.get()
        self.task = task
        current_hand.set(self)
        self.actor.add(self)
        if previous is not None and previous is not self and previous.task is task:
            previous.abandon()

    # A loop that passes its work to another thread takes several messages for each trip.

    def take_ahead(self, count: int) -> list[Tracked]:
        """Take up to `count` more of the tracked messages that wait, to do one after another."""
        inbox, taken = self.actor.inbox, []
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            for _ in range(count):
                item = inbox.put_back.pop() if inbox.put_back else inbox.receiver.receive_nowait()
                if not (isinstance(item, Tracked) and item.source.may_follow(item)):
                    inbox.return_to_front([item])
                    break
                if item.source.start(item):
                    taken.append(item)
        self.items += taken
        inbox.announce_room()
        return taken

    def keep_only(self, place: int) -> None:
        """The messages before this one are handled, and those behind it were never begun."""
        items, self.items = self.items, [self.items[place]]
        behind = [item for item in items[place + 1 :] if item.source.put_back(item)]
        self.actor.inbox.return_to_front(behind)
        for item in items[:place]:
            item.source.handled(item)

    def give_up(self, error: BaseException | None) -> None:
        """What is in hand has failed with `error`, or is unfinished if there is none."""
        if (observer := self.actor.observer) is not None:
            observer(LetGo(self, "unfinished" if error is None else "failed", error))
        items = self.items.copy()
        self.items.clear()
        for item in items:
            if isinstance(item, Tracked):
                if error is None:
                    item.source.unfinished(item)
                else:
                    with _in_trace_of(item):  # the loop is in that of the first that it took
                        item.source.failed(item, error, len(items))
            self.actor.inbox.discard(item)

    def close(self, error: BaseException | None = None) -> None:
        self.give_up(error)
        if self.task is not None:
            if self.task is trio.lowlevel.current_task():
                self.leave_trace()
            self.task = None
            self.actor.remove(self)

    def abandon(self) -> None:
        """The loop was left, and no exception of the actor accounts for that."""
        self.close(
            AbandonedError(
                f"{self.actor.inbox.path} left its loop with this message in hand; "
                "to end after a message, call ctx.stop() and let the loop come round"
            )
        )

    def enter_trace(self, context: Context) -> None:
        self.trace_token = attach(context)

    def leave_trace(self) -> None:
        if self.trace_token is not None:
            detach(self.trace_token)
            self.trace_token = None


class Hands:
    """The open loops of one actor.

    Python does not tell an iterator that its loop was left, or why. If an exception is on its way,
    the supervisor fails the message with it. So a left loop is closed here only once its task has
    ended without one.
    """

    __slots__ = ("_open", "_sweep_at", "inbox", "nursery", "observer", "on_idle")

    def __init__(self, inbox: Inbox, observer: Observer | None, on_idle: Callable[..., None]):
        self.inbox = inbox
        self.observer = observer
        #: Called when a loop ends, or with `about_to_wait=1` when one finds the mailbox empty.
        self.on_idle = on_idle
        self.nursery: trio.Nursery | None = None  # of the actor's latest run
        self._open: dict[Hand, None] = {}
        self._sweep_at = 2

    def __iter__(self) -> Iterator[Hand]:
        return iter(list(self._open))

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, hand: object) -> bool:
        return hand in self._open

    @property
    def message_count(self) -> int:
        return sum(len(hand.items) for hand in self)

    def all_wait(self, about_to_wait: int) -> bool:
        """Whether there is a loop, and each has come round and waits for a message."""
        waiting = about_to_wait + self.inbox.waiting_loops
        return waiting > 0 and waiting >= sum(not hand.left for hand in self._open)

    def add(self, hand: Hand) -> None:
        self._open[hand] = None
        self.inbox.add_slots(hand.size)
        if len(self._open) >= self._sweep_at:
            for each in self:
                if _has_ended(each.task) and not _is_unwinding(each.task):
                    each.abandon()
            self._sweep_at = 2 * len(self._open)

    def remove(self, hand: Hand) -> None:
        del self._open[hand]
        self.inbox.slots -= hand.size
        if not self._open:
            self._sweep_at = 2
        self.on_idle()  # the other loops may have been waiting for this one

    def notice_left(self, hand: Hand, token: trio.lowlevel.TrioToken) -> None:
        """Called by a finalizer, which may run anywhere. So it only signals."""
        hand.left = True
        self._sweep_at = 0  # the next loop to open looks for it
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(self._look_soon, hand)

    def _look_soon(self, hand: Hand) -> None:
        if hand.task is not None and self.nursery is not None:
            with suppress(RuntimeError):  # the run is over, and the supervisor closes the hand
                self.nursery.start_soon(self._close_if_ended, hand)

    async def _close_if_ended(self, hand: Hand) -> None:
        await trio.lowlevel.checkpoint()  # likewise if the run is being cancelled
        if _has_ended(hand.task) and not _may_be_failing(hand.task):
            hand.abandon()
        self.on_idle()


@contextmanager
def _in_trace_of(item: Tracked) -> Iterator[None]:
    token = None if item.context is None else attach(item.context)
    try:
        yield
    finally:
        if token is not None:
            detach(token)


def _has_ended(task: trio.lowlevel.Task | None) -> bool:
    return task is not None and inspect.getcoroutinestate(task.coro) == inspect.CORO_CLOSED


def _may_be_failing(task: trio.lowlevel.Task | None) -> bool:
    """A task that raises cancels its nursery. Its message is then for the supervisor to fail."""
    nursery = task and task.parent_nursery
    return nursery is not None and nursery.cancel_scope.cancel_called


def _is_unwinding(task: trio.lowlevel.Task | None) -> bool:
    nursery = task and task.parent_nursery
    return nursery is not None and _may_be_failing(task) and bool(nursery.child_tasks)
