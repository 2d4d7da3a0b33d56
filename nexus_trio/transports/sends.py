"""Trio's side of sending: the sends of many tasks share a round trip."""

import copy
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Sized
from contextlib import asynccontextmanager
from typing import Generic, TypeAlias, TypeVar

import attrs
import trio

from .._util.nurseries import open_plain_nursery
from .._util.slices import slices

#: A message as the broker takes it. Its length is its size in bytes.
M = TypeVar("M", bound=Sized)
#: The messages of one send, after their delay in milliseconds.
Run: TypeAlias = tuple[int, Sequence[M]]
Write: TypeAlias = Callable[[list[Run[M]]], Awaitable[None]]


@attrs.define(eq=False)
class _Trip(Generic[M]):
    #: By sender, so that one who is cancelled before the trip begins can withdraw.
    runs: dict[object, Run[M]] = attrs.Factory(dict)
    count: int = 0
    size: int = 0
    done: trio.Event = attrs.Factory(trio.Event)
    error: Exception | None = None
    #: A sender was cancelled on the way, and its next send must not overtake this.
    holds_others_back: bool = False


class SendQueue(Generic[M]):
    """What is sent while every connection is busy makes up the next trip: no timer is needed."""

    def __init__(self, max_count: int, max_size: int) -> None:
        self._max_count, self._max_size = max_count, max_size
        self._waiting: deque[_Trip[M]] = deque()
        self._under_way: set[_Trip[M]] = set()
        # The last in goes first, so a program that sends little uses one connection.
        self._idle: list[trio.Event] = []
        self._closed = False

    @property
    def is_idle(self) -> bool:
        """Any thread may ask."""
        return not (self._waiting or self._under_way)

    @asynccontextmanager
    async def serving(self, *writes: Write[M]) -> AsyncIterator[None]:
        """Runs a task for each connection. They are shielded, since cleanup may still send."""
        shield = trio.CancelScope(shield=True)

        async def serve_all() -> None:
            with shield:
                async with trio.open_nursery() as nursery:
                    for write in writes:
                        nursery.start_soon(self.serve, write)

        async with open_plain_nursery() as nursery:
            nursery.start_soon(serve_all)
            try:
                yield
            finally:
                self.close()
                shield.cancel()

    def send(self, messages: Sequence[M], delay: int) -> Awaitable[None]:
        """If this is cancelled, the messages go only if they were on their way."""
        if len(messages) == 1:  # as most sends are
            return self._send((delay, messages), len(messages[0]))
        return self._send_in_parts(messages, delay)

    async def serve(self, write: Write[M]) -> None:
        """Make trips over one connection, until `close`. Several tasks may each do so."""
        while True:
            while not self._waiting or any(each.holds_others_back for each in self._under_way):
                self._idle.append(news := trio.Event())
                await news.wait()
            trip = self._waiting.popleft()
            self._under_way.add(trip)
            if self._waiting:
                self._wake_one()
            try:
                if trip.runs:
                    await write(list(trip.runs.values()))
            except Exception as error:
                trip.error = error
            self._under_way.remove(trip)
            trip.runs.clear()  # or an idle task would keep them
            trip.done.set()

    def close(self) -> None:
        self._closed = True
        for trip in (*self._waiting, *self._under_way):
            trip.error = trio.ClosedResourceError("the connection was closed during the call")
            trip.done.set()

    async def _send_in_parts(self, messages: Sequence[M], delay: int) -> None:
        if not messages:
            await trio.lowlevel.checkpoint()
        for part, size in slices(messages, len, self._max_size, self._max_count):
            await self._send((delay, part), size)

    async def _send(self, run: Run[M], size: int) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise trio.ClosedResourceError("the connection was used after it was closed")
        waiting, count = self._waiting, len(run[1])
        if not waiting or not self._fits(waiting[-1].count + count, waiting[-1].size + size):
            waiting.append(_Trip())
            self._wake_one()
        trip, sender = waiting[-1], object()
        trip.runs[sender] = run
        trip.count += count
        trip.size += size
        try:
            await trip.done.wait()
        except BaseException:
            trip.runs.pop(sender, None)
            trip.holds_others_back |= trip in self._under_way
            raise
        if trip.error is not None:
            raise copy.copy(trip.error)  # each its own, for the traceback

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().set()

    def _fits(self, count: int, size: int) -> bool:
        """A larger message goes alone: a server that finds it too large fails the whole trip."""
        return count <= self._max_count and size <= self._max_size
