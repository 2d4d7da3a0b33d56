"""The loops that read a mailbox. Coming round for the next message marks the last as handled."""

from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .hands import Hand, Hands, LetGo, Took
from .inbox import Tracked
from .shutdown import Shutdown

M = TypeVar("M")

_NOTHING: Any = object()  # None is a message like any other


class _Loop:
    """The iterator of one `async for`. Being dropped is its only sign that the loop was left."""

    __slots__ = ("_hand", "_inbox", "_observer", "_token")

    def __init__(self, actor: Hands, size: int) -> None:
        self._hand = Hand(actor, size)
        self._inbox = actor.inbox
        self._observer = actor.observer
        self._token = trio.lowlevel.current_trio_token()

    def __aiter__(self) -> Self:
        return self

    def __del__(self) -> None:
        if self._hand.task is not None:
            self._hand.actor.notice_left(self._hand, self._token)

    async def _wait_for_item(self) -> Any:
        if not self._inbox.accepting:
            self._hand.actor.on_idle(about_to_wait=1)
        try:
            item = await self._inbox.receiver.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None
        self._inbox.pacer.begin_slice()
        return item


class MessageLoop(_Loop, Generic[M]):
    """`async for message in ctx`."""

    __slots__ = ()

    async def __anext__(self) -> M:
        inbox, hand = self._inbox, self._hand
        if self._observer is not None:
            self._observer(LetGo(hand, "handled"))
        if hand.items:
            item = hand.items.pop()
            if isinstance(item, Tracked):
                item.source.handled(item)
        elif hand.task is None:
            hand.open()
        if hand.trace_token is not None:
            hand.leave_trace()

        try:
            while True:
                pacer = inbox.pacer
                if pacer.now() >= pacer.ends:
                    await pacer.pause()
                else:
                    await checkpoint_if_cancelled()
                try:
                    item = (
                        inbox.put_back.pop() if inbox.put_back else inbox.receiver.receive_nowait()
                    )
                except (trio.WouldBlock, trio.EndOfChannel):
                    item = _NOTHING
                if item is _NOTHING:
                    item = await self._wait_for_item()
                if inbox.room_watchers:
                    inbox.announce_room()

                message: M = item
                if not isinstance(item, Tracked):
                    break
                if item.source.start(item):
                    message = item.message
                    if item.context is not None:
                        hand.enter_trace(item.context)
                    break
        except BaseException:
            hand.close()
            raise
        hand.items.append(item)
        if self._observer is not None:
            self._observer(Took(hand))
        return message


class BatchLoop(_Loop, Generic[M]):
    """`async for messages in ctx.batches(...)`."""

    __slots__ = ("_closed", "_max_batch", "_max_wait", "_shutdown")

    def __init__(self, actor: Hands, max_size: int, max_wait: float, shutdown: Shutdown) -> None:
        super().__init__(actor, max_size)
        self._max_wait = max_wait
        self._shutdown = shutdown
        self._closed = False  # the next message belongs in another batch
        self._max_batch: int | None = None  # that of the messages in hand

    async def __anext__(self) -> list[M]:
        inbox, hand = self._inbox, self._hand
        if self._observer is not None:
            self._observer(LetGo(hand, "handled"))
        self._report_handled()
        hand.leave_trace()
        if hand.task is None:
            hand.open()

        turn = inbox.batch_turn = inbox.batch_turn or trio.Lock()
        try:
            if not inbox.accepting and turn.locked():
                hand.actor.on_idle(about_to_wait=1)
            async with turn:
                while not hand.items:
                    await self._fill()
        except BaseException:
            self._put_back()
            hand.close()
            raise

        for item in hand.items:
            if isinstance(item, Tracked) and item.context is not None:
                hand.enter_trace(item.context)
                break
        if self._observer is not None:
            self._observer(Took(hand))
        return hand.messages

    def _report_handled(self) -> None:
        handled, self._hand.items = self._hand.items, []
        for item in handled:
            if isinstance(item, Tracked):
                item.source.handled(item)

    async def _fill(self) -> None:
        hand = self._hand
        self._closed, self._max_batch = False, None
        self._take_waiting()
        while not hand.items:
            self._take(await self._wait_for_item())
            self._take_waiting()
        self._take_companions()
        if self._is_worth_waiting():
            await self._wait_for_more(trio.current_time() + self._max_wait)
            # A source may have changed its mind meanwhile.
            hand.items = [i for i in hand.items if not isinstance(i, Tracked) or i.source.start(i)]

    async def _wait_for_more(self, deadline: float) -> None:
        inbox = self._inbox
        with self._shutdown.watch(inbox.wake_batch):
            while self._is_worth_waiting() and trio.current_time() < deadline:
                with trio.move_on_at(deadline) as inbox.batch_wait:
                    while self._is_worth_waiting():
                        self._take(await inbox.receiver.receive())
                        self._take_waiting()
                self._take_waiting()
                self._take_companions()

    def _is_worth_waiting(self) -> bool:
        inbox = self._inbox
        # A flush speaks only for the messages of sources.
        flushed = inbox.flushed and isinstance(self._hand.items[-1], Tracked)
        hurried = flushed or not inbox.accepting or self._shutdown.reason is not None
        return self._room() > 0 and self._max_batch is None and not hurried

    def _room(self) -> int:
        size = min(self._hand.size, self._max_batch or self._hand.size)
        return 0 if self._closed else size - len(self._hand.items)

    def _take_waiting(self) -> None:
        inbox = self._inbox
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            while self._room() > 0:
                self._take(
                    inbox.put_back.pop() if inbox.put_back else inbox.receiver.receive_nowait()
                )

    def _take_companions(self) -> None:
        items = self._hand.items
        for item in items.copy():
            if (room := self._room()) <= 0:
                return
            if isinstance(item, Tracked):
                items += item.source.companions(item, room)

    def _take(self, item: object) -> None:
        inbox, items = self._inbox, self._hand.items
        if inbox.room_watchers:
            inbox.announce_room()
        max_batch = item.max_batch if isinstance(item, Tracked) else None
        if items and max_batch != self._max_batch:
            inbox.return_to_front([item])
            self._take_companions()
            self._closed = True
        elif not isinstance(item, Tracked) or item.source.start(item):
            items.append(item)
            self._max_batch = max_batch

    def _put_back(self) -> None:
        """The actor never saw a batch that was cancelled half filled, so nothing has failed."""
        hand = self._hand
        plain: list[Any] = []
        items, hand.items = hand.items, []
        for item in items:
            # Closing the hand returns a kept message to its source.
            (hand.items if isinstance(item, Tracked) and item.kept else plain).append(item)
        self._inbox.return_to_front(plain)
