"""One connection, used from a thread, so that the Trio loop never waits for the disk."""

import logging
import os
import sqlite3
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import trio

from ..._bridge.clock import hold_the_clock
from ..._util.errors import ConfigurationError
from ...messenger.errors import TransportError
from . import migration, schema
from .sql import BUSY_SECONDS, transaction

logger = logging.getLogger("nexus_trio.sqlite")

P = ParamSpec("P")
T = TypeVar("T")

_COMPLAIN_SECONDS = 10


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._opened: tuple[int, int] | None = None
        self._closed = False
        # Also keeps us out of the default limiter, which the user's own threads may exhaust.
        self._turn = trio.CapacityLimiter(1)

    async def call(
        self,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `work(connection, ...)`, waiting for other processes as long as it takes.

        If this is cancelled, the work was not done.
        """
        if self._closed:
            raise trio.ClosedResourceError("the transport was used after its `async with` block")
        complain_at = trio.current_time() + _COMPLAIN_SECONDS
        while True:
            try:
                return await self._in_thread(lambda: work(self._connect(), *args, **kwargs))
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code == sqlite3.SQLITE_NOTADB:
                    raise ConfigurationError(f"{self.path} is not a SQLite database") from None
                if code != sqlite3.SQLITE_BUSY:
                    raise TransportError(f"{self.path}: {error}") from error
            if trio.current_time() >= complain_at:
                logger.warning("Still waiting for another process to unlock %s", self.path)
                complain_at += 6 * _COMPLAIN_SECONDS
            await trio.sleep(0.001)

    async def aclose(self) -> None:
        self._closed = True
        with trio.CancelScope(shield=True):
            await self._in_thread(self._disconnect)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with hold_the_clock():
            return await trio.to_thread.run_sync(work, limiter=self._turn)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is not None and self._identity() != self._opened:
            # Or we would go on polling a deleted file, while producers fill a new one.
            logger.warning("%s was deleted or replaced, and is opened anew", self.path)
            self._disconnect()
        if self._connection is None:
            connection = sqlite3.connect(
                self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                connection.execute("PRAGMA secure_delete = FAST")
                self._prepare(connection)
                # A batch rewrites more than the default cache holds, and the undo log of one
                # statement would otherwise go through a temporary file.
                connection.execute("PRAGMA cache_size = -8192")
                connection.execute("PRAGMA temp_store = MEMORY")
                connection.execute("PRAGMA synchronous = NORMAL")
                connection.execute("PRAGMA wal_autocheckpoint = 4000")
                connection.execute("PRAGMA journal_size_limit = 67108864")
            except BaseException:
                connection.close()
                raise
            self._connection, self._opened = connection, self._identity()
        return self._connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """Create or upgrade the tables. A newer format is refused before any write."""
        version = schema.version_of(connection, self.path)
        connection.execute("PRAGMA journal_mode = WAL")
        if version == schema.VERSION:
            return
        with transaction(connection):
            version = schema.version_of(connection, self.path)  # another may have been quicker
            if version is None:
                schema.create(connection)
            elif version != schema.VERSION:
                logger.info("Upgrading %s to format %d", self.path, schema.VERSION)
                migration.upgrade(connection)

    def _identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_dev, status.st_ino
