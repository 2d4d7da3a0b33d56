"""The loop that reads a mailbox a list at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

import trio

from .loops import Loop
from .parcel import Mark, Parcel

if TYPE_CHECKING:
    from .cell import Cell

M = TypeVar("M")


class Gathering:
    """The batch loops of one actor fill their batches in turn, so that the batches come full."""

    def __init__(self) -> None:
        self.turn = trio.Lock()
        self.wait = trio.CancelScope()


class BatchLoop(Loop, Generic[M]):
    """`async for messages in ctx.batches(...)`."""

    __slots__ = ("_ended", "_flushed", "_limit", "_max_wait")

    def __init__(self, cell: Cell, max_size: int, max_wait: float) -> None:
        super().__init__(cell, max_size)
        self._max_wait = max_wait
        self._flushed = False  # it takes what is there, but waits for no more
        self._ended = False  # the next message belongs in another batch
        self._limit: int | None = None  # the `batch_limit` of what is in hand

    async def __anext__(self) -> list[M]:
        hand, self.hand = self.hand, []
        for item in hand:
            if isinstance(item, Parcel):
                item.handled()
        self._leave_trace()
        if self.task is None:
            self._open()

        cell = self.cell
        gathering = cell.gathering = cell.gathering or Gathering()
        try:
            if cell.stopping and gathering.turn.locked():
                cell.continue_stopping(about_to_wait=1)
            async with gathering.turn:
                await self._gather(gathering)
        except BaseException:
            self._put_back()
            self.close()
            raise

        for item in self.hand:
            if isinstance(item, Parcel) and item.context is not None:
                self._enter_trace(item.context)
                break
        return [item.message if isinstance(item, Parcel) else item for item in self.hand]

    async def _gather(self, gathering: Gathering) -> None:
        cell = self.cell
        while not self.hand:
            self._flushed, self._ended, self._limit = False, False, None
            self._take_waiting()
            if not self.hand:
                self._take(await self._wait_for_item())
        self._take_waiting()
        self._take_followers()
        if self._complete() or self._flushed or cell.stopping or self._limit is not None:
            return
        with (
            trio.move_on_after(self._max_wait) as gathering.wait,
            cell.system.on_shutdown(gathering.wait.cancel),
        ):
            while not self._complete() and not self._flushed:
                self._take(await cell.receiver.receive())
                self._take_waiting()

    def _room(self) -> int:
        return min(self.size, self._limit or self.size) - len(self.hand)

    def _complete(self) -> bool:
        return self._ended or self._room() <= 0

    def _take_waiting(self) -> None:
        cell = self.cell
        try:
            while not self._complete():
                self._take(cell.put_back.pop() if cell.put_back else cell.receiver.receive_nowait())
        except (trio.WouldBlock, trio.EndOfChannel):
            pass

    def _take(self, item: object) -> None:
        if self.cell.room_callbacks:
            self.cell.announce_room()
        limit = item.batch_limit if isinstance(item, Parcel) else None
        if isinstance(item, Mark):
            self._take_followers()
            self._flushed |= item.message
        elif self.hand and limit != self._limit:  # it belongs in the next batch
            self.cell.put_back.append(item)
            self.cell.share_put_back()
            self._ended = True
        elif not isinstance(item, Parcel) or item.start():
            self.hand.append(item)
            self._limit = limit
            self._flushed = False  # a flush speaks only for the messages before it

    def _take_followers(self) -> None:
        for item in list(self.hand):
            if (room := self._room()) <= 0:
                return
            if isinstance(item, Parcel):
                self.hand += item.followers(room)

    def _put_back(self) -> None:
        """The actor never saw a batch that was cancelled half gathered, so nothing has failed."""
        hand, self.hand = self.hand, []
        for item in reversed(hand):
            if isinstance(item, Parcel) and item.kept:
                self.hand.append(item)  # `close` returns it to its sender
            else:
                self.cell.put_back.append(item)
        self.hand.reverse()
        self.cell.share_put_back()
