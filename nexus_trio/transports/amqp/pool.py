"""A transport's connections, apart from the one that consumes. Each is opened when it is needed."""

import asyncio
import enum
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import attrs

from .connection import Connection, spawn
from .publisher import Publisher
from .settings import Settings


class Use(enum.Enum):
    SENDS = enum.auto()
    #: Apart from sends, so that those can neither hold up a settlement nor fail it.
    COPIES = enum.auto()
    #: It never publishes, so an alarm does not stop it.
    QUERIES = enum.auto()


class ConnectionPool:
    def __init__(self, settings: Settings) -> None:
        # These hold no message, so it costs little to give a silent node up sooner.
        self._settings = attrs.evolve(settings, heartbeat=max(1, settings.heartbeat // 3))
        # The one under `None` was opened at the start, and goes to the first use that asks.
        self._opened: dict[Use | None, asyncio.Future[Publisher]] = {}

    async def get(self, use: Use | None) -> Publisher:
        """Callers share one attempt to connect, and its failure."""
        if use not in self._opened and None in self._opened:
            self._opened[use] = self._opened.pop(None)
        opening = self._opened.get(use)
        if opening is not None and (publisher := _alive(opening)):
            return publisher
        if opening is None or opening.done():
            last = None if opening is None else _opened(opening)
            after_silence = last is not None and last.connection.went_silent
            opening = self._opened[use] = spawn(self._open(after_silence=after_silence))
        return await asyncio.shield(opening)

    async def for_queries(self) -> Connection:
        return (await self.get(Use.QUERIES)).connection

    def check_alarm(self, use: Use) -> None:
        """Raise if that connection has run into one."""
        if use in self._opened and (publisher := _alive(self._opened[use])):
            publisher.connection.check_alarm()

    @asynccontextmanager
    async def open_extra(self) -> AsyncIterator[Connection]:
        """For requests that may hang, and must not hold up the queries."""
        connection = (await self._open()).connection
        try:
            yield connection
        finally:
            await connection.close()

    async def _open(self, *, after_silence: bool = False) -> Publisher:
        publisher = Publisher(self._settings, after_silence=after_silence)
        await publisher.connection.open(confirms=True)
        return publisher

    async def close(self) -> None:
        for opening in self._opened.values():
            opening.cancel()
        publishers = filter(None, map(_alive, self._opened.values()))
        await asyncio.gather(*(each.connection.close() for each in publishers))


def _opened(opening: asyncio.Future[Publisher]) -> Publisher | None:
    succeeded = opening.done() and not opening.cancelled() and not opening.exception()
    return opening.result() if succeeded else None


def _alive(opening: asyncio.Future[Publisher]) -> Publisher | None:
    publisher = _opened(opening)
    return publisher if publisher and publisher.connection.alive else None
