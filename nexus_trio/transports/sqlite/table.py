"""Sending on the program's own connection to the queue's file.

It opens no connection of ours, which would wait for the lock that the program's one holds.
"""

from collections.abc import Mapping

from ..._util.errors import ConfigurationError, printable
from ...messenger.errors import WrongDatabaseError
from ...messenger.tables import Send, Steps, Transaction, file_of_connection, is_same_file
from . import clock, schema
from .queue import INSERT_DELAYED, INSERT_ONE, rows_of


class SqliteTable:
    def __init__(self, path: str, queue: str, max_message_size: int) -> None:
        self._path = path
        self.file: str | None = path
        self._queue = queue
        self.max_message_size = max_message_size
        self.attributes: Mapping[str, str] = {
            "messaging.system": "sqlite",
            "messaging.destination.name": queue,
        }

    def insert(self, transaction: Transaction, send: Send) -> Steps[None]:
        other: str = transaction.dialect
        if other == "SQLite":
            other = yield from file_of_connection()
        if not is_same_file(other, self._path):
            raise WrongDatabaseError(
                f"the queue is in {self._path}, but the connection is to "
                f"{printable(other) or 'a database in memory'}"
            )
        statement, due = INSERT_ONE, tuple[float, ...]()
        if send.delay:
            statement, due = INSERT_DELAYED, (clock.wall() + send.delay,)
        first, *others = [(*row, *due) for row in rows_of(self._queue, send.batch)]
        # It writes before it reads: after a read, SQLite would not wait for another writer.
        try:
            yield statement, first
        except Exception as error:
            if "no such table" not in str(error) and "has no column" not in str(error):
                raise
            yield from self._set_up()
            yield statement, first
        yield from self._require_version()
        for row in others:
            yield statement, row

    def _set_up(self) -> Steps[None]:
        yield "SAVEPOINT nexus_set_up", ()
        try:
            yield "CREATE TABLE IF NOT EXISTS nexus_schema (version INTEGER NOT NULL)", ()
            if not (yield "SELECT 1 FROM nexus_schema", ()):
                for statement in schema.CREATION[1:]:
                    yield statement, ()
        except Exception:
            yield "ROLLBACK TO nexus_set_up", ()
            yield "RELEASE nexus_set_up", ()
            raise
        yield "RELEASE nexus_set_up", ()
        yield from self._require_version()

    def _require_version(self) -> Steps[None]:
        [(version,)] = yield "SELECT max(version) FROM nexus_schema", ()
        if version != schema.VERSION:
            cure = "start a worker, which upgrades it" if version == 1 else "upgrade nexus-trio"
            raise ConfigurationError(
                f"{self._path} has schema version {version!r}, but this nexus-trio writes version "
                f"{schema.VERSION}; {cure}"
            )
