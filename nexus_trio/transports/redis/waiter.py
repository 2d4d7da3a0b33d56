"""Waiting for news. It leases nothing, so giving up on it loses nothing."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ...messenger.errors import TransportError
from .connection import Argument, Connection
from .consumer import Consumer
from .link import Link, milliseconds
from .recovery import Recovery

# Redis announces new entries only. Hand-backs, freed keys and expired leases must be looked for.
_LONGEST_BLOCK = 1
# Those polls are most of what an idle worker costs, so they are further apart once it has held
# nothing for this long.
_IDLE_SECONDS = 1
_IDLE_FACTOR = 3


class Waiter:
    """Cancelling a call would cost its connection, so each runs as a task that outlives a wait.

    Those tasks return their errors, since nobody may be waiting any more.
    """

    def __init__(
        self, link: Link, blocking_link: Link, recovery: Recovery, consumer: Consumer
    ) -> None:
        self._consumer = consumer
        self._link = link
        self._blocking_link = blocking_link
        self._recovery = recovery
        # The connection that `link` had when `blocking_link` got its own.
        self._paired_with: Connection | None = None
        self._peeking: asyncio.Task[Any] | None = None
        self._reading: asyncio.Task[Any] | None = None

    async def wait(self, interval: float, skip: Sequence[str]) -> None:
        if self._peeking is not None and not self._peeking.done():
            await asyncio.wait([self._peeking])  # its answer may be for another `skip`
        idle_since = time.monotonic()
        while True:
            now = time.monotonic()
            if self._consumer.holds_messages:
                idle_since = now
            factor = _IDLE_FACTOR if now - idle_since >= _IDLE_SECONDS else 1
            longest = min(interval * factor, _LONGEST_BLOCK)
            self._peeking = asyncio.create_task(self._peek(longest, skip))
            if not (quiet := _checked(await asyncio.shield(self._peeking))):
                return
            pause, *after = quiet
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read(after))
            done, _ = await asyncio.wait([self._reading], timeout=pause / 1000)
            if done and _checked(done.pop().result()):
                return

    async def close(self) -> None:
        for task in (self._peeking, self._reading):
            if task is not None:
                task.cancel()
        await self._blocking_link.close()

    async def _peek(self, interval: float, skip: Sequence[str]) -> Any:
        try:
            await self._recovery.reclaim()
            longest = max(1, milliseconds(interval))
            quiet = await self._link.run("peek", longest, msgspec.json.encode(skip))
            return self._consumer.is_in_step() and quiet  # or else a fetch has to put that right
        except TransportError as error:
            return error

    async def _read(self, after: Sequence[bytes]) -> bool | TransportError:
        link = self._blocking_link
        if self._paired_with is not self._link.connection:  # a read would never notice a failover
            self._paired_with = self._link.connection
            await link.close()
        read: list[Argument] = ["XREAD", "COUNT", 1, "BLOCK", milliseconds(_LONGEST_BLOCK)]
        read += ["STREAMS", link.stream, link.requeued, *after]
        try:
            return bool(await link.call(*read, blocks=_LONGEST_BLOCK))
        except TransportError as error:
            return error


def _checked(outcome: Any) -> Any:
    if isinstance(outcome, TransportError):
        raise outcome
    return outcome
