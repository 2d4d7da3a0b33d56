"""One connection, used from a thread, so that the Trio loop never waits for the disk."""

import os
import sqlite3
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import trio

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.errors import TransportError
from . import migration, schema
from .connection import Connection
from .thread import OwnThread

logger = Logger("nexus_trio.sqlite")

P = ParamSpec("P")
T = TypeVar("T")

_COMPLAIN_SECONDS = 10


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: Connection | None = None
        self._opened: tuple[int, int] | None = None
        self._closed = False
        self._thread = OwnThread()

    async def call(
        self,
        work: Callable[Concatenate[Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `work(connection, ...)`, waiting for other processes as long as it takes.

        If this is cancelled, the work was not done.
        """
        complain_at = trio.current_time() + _COMPLAIN_SECONDS
        while not self._closed:
            try:
                return await self._thread.run(lambda: work(self._connect(), *args, **kwargs))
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
        raise trio.ClosedResourceError("the transport was used after its `async with` block")

    async def aclose(self) -> None:
        self._closed = True
        try:
            with trio.CancelScope(shield=True):
                await self._thread.run(self._disconnect)
        finally:
            self._thread.stop()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> Connection:
        if self._connection is not None and self._identity() != self._opened:
            # Or we would go on polling a deleted file, while producers fill a new one.
            logger.warning("%s was deleted or replaced, and is opened anew", self.path)
            self._disconnect()
        if self._connection is None:
            connection = Connection(self.path)
            try:
                connection.execute("PRAGMA secure_delete = FAST")
                self._prepare(connection)
                connection.tune()
            except BaseException:
                connection.close()
                raise
            self._connection, self._opened = connection, self._identity()
        return self._connection

    def _prepare(self, connection: Connection) -> None:
        """Create or upgrade the tables. A newer format is refused before any write."""
        version = schema.version_of(connection, self.path)
        connection.execute("PRAGMA journal_mode = WAL")
        if version == schema.VERSION:
            return
        with connection.transaction():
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
