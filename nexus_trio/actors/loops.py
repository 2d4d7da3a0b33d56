"""The loops that read a mailbox. Coming round for the next message is what settles the last."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio
from opentelemetry.context import Context, attach, detach
from trio.lowlevel import checkpoint_if_cancelled

from .errors import AbandonedError
from .left_loops import notice_left
from .observer import Observer
from .parcel import Parcel

if TYPE_CHECKING:
    from .batches import BatchLoop
    from .cell import Cell

M = TypeVar("M")

#: The loop that this task runs, or was started from.
current_loop: ContextVar[Loop | None] = ContextVar("current_loop", default=None)

_NOTHING: Any = object()  # None is a message like any other


class Loop:
    """One `async for` over a mailbox, and what it has in hand."""

    __slots__ = ("_trace_token", "cell", "hand", "left", "size", "task")

    def __init__(self, cell: Cell, size: int = 1) -> None:
        self.cell = cell
        self.size = size
        self.hand: list[Any] = []  # messages and parcels
        self.task: trio.lowlevel.Task | None = None  # None unless the loop is open
        self.left = False  # its `async for` is over, though it is not closed yet
        self._trace_token: Any = None

    def holds_retried(self) -> bool:
        return any(isinstance(item, Parcel) and item.retried for item in self.hand)

    def fail(self, error: BaseException | None) -> None:
        """Give up what is in hand: failed with `error`, or unfinished if there is none."""
        if (observer := self.cell.system.observer) is not None:
            observer.let_go(self, "unfinished" if error is None else "failed", error)
        hand, self.hand = self.hand, []
        for item in hand:
            if isinstance(item, Parcel):
                if error is None:
                    item.unfinished()
                elif len(hand) > 1:
                    item.failed_in_batch(error, len(hand))
                else:
                    item.failed(error)
            self.cell.bury(item)

    def abandon(self) -> None:
        """The loop was left, and no exception of the actor accounts for that."""
        self.close(
            AbandonedError(
                f"{self.cell.ref.path} left its loop with this message in hand; "
                "to end after a message, call ctx.stop() and let the loop come round"
            )
        )

    def close(self, error: BaseException | None = None) -> None:
        self.fail(error)
        if self.task is not None:
            if self.task is trio.lowlevel.current_task():
                self._leave_trace()
            self.task = None
            self.cell.remove_loop(self)

    def _open(self) -> None:
        task, previous = trio.lowlevel.current_task(), current_loop.get()
        self.task = task
        current_loop.set(self)
        self.cell.add_loop(self)
        if previous is not None and previous is not self and previous.task is task:
            previous.abandon()

    def _enter_trace(self, context: Context) -> None:
        self._trace_token = attach(context)

    def _leave_trace(self) -> None:
        if self._trace_token is not None:
            detach(self._trace_token)
            self._trace_token = None

    async def _wait_for_item(self) -> Any:
        cell = self.cell
        if cell.stopping:
            cell.continue_stopping(about_to_wait=1)
        try:
            item = await cell.receiver.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None
        cell.pacer.begin_slice()
        return item


class MessageLoop(Loop, Generic[M]):
    """`async for message in ctx`."""

    __slots__ = ()

    async def __anext__(self) -> M:
        cell, hand = self.cell, self.hand
        if hand:
            item = hand.pop()
            if isinstance(item, Parcel):
                item.handled()
        elif self.task is None:
            self._open()
        if self._trace_token is not None:
            self._leave_trace()

        try:
            while True:
                pacer = cell.pacer
                if pacer.now() >= pacer.ends:
                    await pacer.pause()
                else:
                    await checkpoint_if_cancelled()
                try:
                    item = cell.put_back.pop() if cell.put_back else cell.receiver.receive_nowait()
                except (trio.WouldBlock, trio.EndOfChannel):
                    item = _NOTHING
                if item is _NOTHING:
                    item = await self._wait_for_item()
                if cell.room_callbacks:
                    cell.announce_room()

                if not isinstance(item, Parcel):
                    hand.append(item)
                    return item  # type: ignore[no-any-return]
                if item.start():
                    hand.append(item)
                    if item.context is not None:
                        self._enter_trace(item.context)
                    return item.message  # type: ignore[no-any-return]
        except BaseException:
            self.close()
            raise


class Reader(Generic[M]):
    """The iterator of an `async for`. Being dropped is its only sign that the loop was left."""

    # As a slot, `__anext__` leads straight to the loop's, with no call in between.
    __slots__ = ("__anext__", "_loop", "_token")

    __anext__: Callable[[], Awaitable[Any]]

    def __init__(self, loop: MessageLoop[Any] | BatchLoop[Any]) -> None:
        self._loop = loop
        observer = loop.cell.system.observer
        self.__anext__ = loop.__anext__ if observer is None else partial(_observed, loop, observer)
        self._token = trio.lowlevel.current_trio_token()

    def __aiter__(self) -> Self:
        return self

    def __del__(self) -> None:
        loop = self._loop
        if loop.task is not None:
            loop.left = True
            loop.cell.sweep_at = 0  # the next loop to open looks for it
            with suppress(trio.RunFinishedError):  # a finalizer may run anywhere, so only signal
                self._token.run_sync_soon(notice_left, loop)


async def _observed(loop: MessageLoop[Any] | BatchLoop[Any], observer: Observer) -> Any:
    observer.let_go(loop, "handled")
    message = await loop.__anext__()
    observer.took(loop)
    return message
