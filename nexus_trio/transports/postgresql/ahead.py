"""Leasing the next batch while the worker takes in the last, so that both work at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import attrs

from ..._util.errors import NexusError
from .link import Cursor


@attrs.frozen
class Batch:
    """Leased messages that have arrived, and are not yet Python objects."""

    lease: int
    count: int
    size: int
    rows: Cursor


#: `Fetcher._fetch`, which says what its arguments and its result mean.
Fetch = Callable[[int, int, Collection[str], int, float], Awaitable[Batch | bool]]

#: A batch that is not asked for within this time goes back. Its lease is longer by as much.
KEEP_SECONDS = 0.25
_FEWEST_MESSAGES, _MOST_BYTES = 256, 2**21
# The request must be on its way before this thread or Trio's gets busy with the last batch.
_STEPS_TO_SEND = 3


class FetchAhead:
    """It acts only for a worker that keeps asking soon for the same large number, and getting it.

    A batch is given whole or not at all, so that no key is ever split.
    """

    def __init__(self, fetch: Fetch, hand_back: Callable[[int], None]) -> None:
        self._fetch = fetch
        self._hand_back = hand_back
        self._last_limit = 0
        self._task: asyncio.Task[None] | None = None
        self._batch: Batch | None = None
        self._ends = 0.0
        self._is_outdated = False
        self._keeps_pace = False

    async def expect_more(self, limit: int, skip: Collection[str], got: int) -> None:
        is_steady, self._last_limit = limit == self._last_limit, limit
        if self._batch or not (self._task is None or self._task.done()):
            return
        self._ends, self._is_outdated = time.monotonic() + KEEP_SECONDS, False
        if is_steady and self._keeps_pace and not skip and got == limit >= _FEWEST_MESSAGES:
            self._task = asyncio.create_task(self._run(limit))
            for _ in range(_STEPS_TO_SEND):
                await asyncio.sleep(0)

    def outdate(self) -> None:
        """Earlier messages have been handed back, and the batch must not overtake them."""
        self._is_outdated = True

    async def take(self, limit: int, max_bytes: int, skip: Collection[str]) -> Batch | None:
        """The batch, if there is one and it is what a fetch could have given."""
        self._keeps_pace = time.monotonic() < self._ends
        is_fresh = self._keeps_pace and not self._is_outdated
        if self._task is not None and not self._task.done():
            await asyncio.wait([self._task])
        batch = self._batch
        if batch and (not is_fresh or skip or batch.count > limit or batch.size > max_bytes):
            self._give_up(self._ends)
        batch, self._batch = self._batch, None
        return batch

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._batch = None

    async def _run(self, limit: int) -> None:
        with suppress(NexusError):  # the worker's own fetch meets it too, if it lasts
            if isinstance(
                found := await self._fetch(limit, _MOST_BYTES, (), 0, KEEP_SECONDS), Batch
            ):
                self._batch = found
                asyncio.get_running_loop().call_later(KEEP_SECONDS, self._give_up, self._ends)

    def _give_up(self, ends: float) -> None:
        if self._batch and ends == self._ends:
            self._hand_back(self._batch.lease)
            self._batch = None
