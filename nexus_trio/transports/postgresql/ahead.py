"""Leasing the next batch while the worker takes in the last, so that both work at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from ..._util.errors import NexusError
from ...messenger.envelope import Delivery

#: Given a limit, bytes, types to skip, a reach, and seconds to add to the lease.
Fetch = Callable[[int, int, Collection[str], int, float], Awaitable[list[Delivery] | None]]

#: A batch that is not asked for within this time goes back. Its lease is longer by as much.
KEEP_SECONDS = 0.25
_FEWEST_MESSAGES, _MOST_BYTES = 256, 2**20


class FetchAhead:
    """It acts only for a worker that keeps asking for the same large number, and getting it.

    A batch is given whole or not at all, so that no key is ever split.
    """

    def __init__(self, fetch: Fetch, hand_back: Callable[[int], None]) -> None:
        self._fetch = fetch
        self._hand_back = hand_back
        self._last_limit = 0
        self._task: asyncio.Task[None] | None = None
        self._batch: list[Delivery] = []
        self._ends = 0.0

    def expect_more(self, limit: int, skip: Collection[str], got: Sequence[Delivery]) -> None:
        is_steady, self._last_limit = limit == self._last_limit, limit
        is_idle = not self._batch and (self._task is None or self._task.done())
        if is_steady and is_idle and not skip and len(got) == limit >= _FEWEST_MESSAGES:
            self._ends = time.monotonic() + KEEP_SECONDS
            self._task = asyncio.create_task(self._run(limit))

    async def take(self, limit: int, max_bytes: int, skip: Collection[str]) -> list[Delivery]:
        """The batch, if there is one and it is what a fetch could have given."""
        is_fresh = time.monotonic() < self._ends
        if self._task is not None and not self._task.done():
            await asyncio.wait([self._task])
        size = sum(each.size for each in self._batch[:-1])
        if not is_fresh or skip or len(self._batch) > limit or size >= max_bytes:
            self._give_up(self._ends)
        batch, self._batch = self._batch, []
        return batch

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._batch = []

    async def _run(self, limit: int) -> None:
        with suppress(NexusError):  # the worker's own fetch meets it too, if it lasts
            self._batch = await self._fetch(limit, _MOST_BYTES, (), 0, KEEP_SECONDS) or []
            asyncio.get_running_loop().call_later(KEEP_SECONDS, self._give_up, self._ends)

    def _give_up(self, ends: float) -> None:
        if self._batch and ends == self._ends:
            self._hand_back(self._batch[0].receipt)
            self._batch = []
