"""The SQLite queue as a `Transport`."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

import trio

from ..._bridge.clock import time_is_virtual
from ..._bridge.gil import share_the_gil
from ..._util.errors import ConfigurationError, NexusError
from ..._util.logs import Logger
from ..._util.wakeup import Wakeup
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedStore, Failure
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.serializer import Serializer
from ...messenger.transport import (
    MAX_MESSAGE_SIZE,
    Abilities,
    CountsByType,
    Transport,
    TransportStatistics,
)
from ..dsn import Dsn, parse_name, parse_seconds, parse_size
from . import clock, listing, needs
from .database import Database
from .disk import DiskFullError
from .failed import SqliteFailedStore
from .purge import purge
from .queue import Queue
from .sends import Sends
from .state import SqliteState
from .table import SqliteTable

logger = Logger("nexus_trio.sqlite")

# A wait that finds nothing ends after this long, and the next one tidies the file.
_QUIET_SECONDS = 1


class SqliteTransport(Transport):
    abilities = Abilities(stores_waits=True, defers=True, keeps_order=True, skips_types=True)

    def __init__(
        self,
        database: Database,
        serializer: Serializer,
        queue: str = "default",
        redeliver_timeout: float = 30,
        max_message_size: int = MAX_MESSAGE_SIZE,
    ) -> None:
        super().__init__(serializer, max_message_size)
        self.lease = redeliver_timeout
        self._table = SqliteTable(database.path, queue, max_message_size)
        self.attributes = self._table.attributes
        self.subscriptions = [("sqlite", os.path.realpath(database.path), queue)]
        self._call = database.call
        self._database = database
        self._queue = Queue(queue, redeliver_timeout)
        self._sends = Sends(database, self._queue)
        self.state = SqliteState(database, self._queue, self._announce)
        # Set by what this transport does itself, and by a poll that finds what others have done.
        self._news = Wakeup()
        self._last_skipped: frozenset[str] = frozenset()

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        try:
            await self._sends.send(batch, delay)
        finally:  # another sender may have committed it, even if this one is cancelled
            self._announce()

    def table(self) -> SqliteTable:
        return self._table

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        self._news.clear()
        self._last_skipped = frozenset(skip)
        while True:
            try:
                return await self._call(self._queue.take, limit, max_bytes, self._last_skipped)
            except DiskFullError:
                if (limit := limit // 2) == 0:
                    raise

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        if self._queue.is_catching_up or not self._last_skipped.issubset(skip):
            self._announce()
        # The thread polls, since that costs far less than a round of the receiver's. It cannot
        # follow a virtual clock, and would spin if it had no time between its looks.
        longest = timeout if time_is_virtual() or not timeout else max(timeout, _QUIET_SECONDS)
        has_work = partial(self._queue.has_work, skip=frozenset(skip))
        with trio.move_on_after(longest):
            await self._database.tidy()
            with self._database.polling(has_work, timeout, on_found=self._announce):
                await self._news.wait()

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        lost = await self._update(self._queue.ack, deliveries)
        if any(delivery.key is not None for delivery in deliveries):
            self._announce()  # the next of its key may be ready now
        return lost

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        lost = await self._update(self._queue.park, failures)
        self._announce()
        return lost

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        lost = await self._update(self._queue.release, deliveries, clock.wall())
        self._announce()
        return lost

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._update(self._queue.defer, deliveries, clock.wall())

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._update(self._queue.renew, deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._call(self._queue.record_attempts, dict(attempts), clock.wall())

    async def statistics(self) -> TransportStatistics:
        return await self._call(self._queue.statistics)

    async def oldest_age(self) -> float | None:
        return await self._call(listing.oldest_age, self._queue.name)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        async with self._database.another() as reader:
            return await reader.call(listing.statistics_by_type, self._queue.name)

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        async with self._database.another() as reader:
            return await reader.call(listing.peek, self._queue.name, state, type, limit, max_bytes)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        try:
            await purge(self._database, self._queue.name, type, on_removed)
        finally:
            self._announce()  # the next of a key may be ready now

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        store = SqliteFailedStore(self._database, self._queue, ids, self._announce)
        await self._call(store.begin)
        yield store

    async def release_all(self) -> None:
        cause = f"{self._database.path} is busy"
        with trio.move_on_after(0.3, shield=True):
            try:
                await self._call(self._queue.release_all)
                return
            except NexusError as error:
                cause = str(error)
        logger.warning("Leased messages will come back when their lease ends: %s", cause)

    async def _update(
        self, work: Callable[..., list[Delivery]], items: Sequence[Any], *args: Any
    ) -> list[Delivery]:
        """In one commit, or in several if the disk has no room for one so large."""
        try:
            return await self._call(work, items, *args)
        except DiskFullError:
            if (half := len(items) // 2) == 0:
                raise
        lost = await self._update(work, items[:half], *args)
        return lost + await self._update(work, items[half:], *args)

    def _announce(self) -> None:
        self._news.set()


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    options = _options(dsn)
    needs.check_library()
    database = Database(_path(dsn))
    transport = SqliteTransport(database, serializer, **options)
    with share_the_gil():
        try:
            await database.call(lambda _: None)
            try:
                yield transport
            finally:
                await transport.release_all()
        finally:
            await database.aclose()


def table_at(dsn: Dsn) -> SqliteTable:
    """What `table` gives, without opening the file."""
    options = _options(dsn)
    size = options.get("max_message_size", MAX_MESSAGE_SIZE)
    return SqliteTable(_path(dsn), options.get("queue", "default"), size)


def _options(dsn: Dsn) -> dict[str, Any]:
    return dsn.options(
        queue=parse_name, redeliver_timeout=parse_seconds, max_message_size=parse_size
    )


def _path(dsn: Dsn) -> str:
    name = unquote(dsn.path[1:], errors="surrogateescape")
    if dsn.authority or not name or "\0" in name:
        raise ConfigurationError(
            "expected sqlite:///relative.db (three slashes) or sqlite:////absolute.db (four)"
        )
    if name == ":memory:":
        raise ConfigurationError("for a queue in memory, use the DSN memory://")
    path = os.path.abspath(name)
    if os.path.isdir(path):
        raise ConfigurationError(f"{path} is a folder, not a SQLite database")
    needs.check_permissions(os.path.realpath(path))
    if not os.path.isdir(os.path.dirname(path)):
        raise ConfigurationError(f"cannot create {path}: its folder does not exist")
    if os.path.isfile(path) and os.path.getsize(path) == 1:  # SQLite would write over it
        raise ConfigurationError(f"{path} is not a SQLite database")
    return path
