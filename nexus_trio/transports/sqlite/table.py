"""Sending on the program's own connection to the queue's file.

It opens no connection of ours, which would wait for the lock that the program's one holds.
"""

from collections.abc import Mapping
from typing import TypeVar

from ..._util.errors import ConfigurationError, printable
from ...messenger.errors import WrongDatabaseError
from ...messenger.sends import Send
from ...messenger.state import Swap
from ...messenger.tables import (
    Steps,
    Transaction,
    creating_if_missing,
    file_of_connection,
    is_same_file,
)
from . import clock, schema
from .queue import INSERT_DELAYED, INSERT_ONE, rows_of
from .state import SET_IF_ABSENT

T = TypeVar("T")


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

    def insert(self, transaction: Transaction, send: Send, swap: Swap | None) -> Steps[bool]:
        other: str = transaction.dialect
        if other == "SQLite":
            other = yield from file_of_connection()
        if not is_same_file(other, self._path):
            raise WrongDatabaseError(
                f"the queue is in {self._path}, but the connection is to "
                f"{printable(other) or 'a database in memory'}"
            )
        if swap is None:
            yield from self._add(send)
            return True
        # A write that changes nothing, so that the driver begins its transaction, if it would.
        yield from creating_if_missing(
            schema.ENTRIES_TABLE, "DELETE FROM nexus_entries WHERE 0", ()
        )
        return (yield from _atomically(self._add_if(swap, send)))

    def _add_if(self, swap: Swap, send: Send) -> Steps[bool]:
        now = clock.wall()
        yield SET_IF_ABSENT, (self._queue, swap.name, swap.value, now + swap.seconds, now)
        if is_made := (yield "SELECT changes()", ()) == [(1,)]:
            yield from self._add(send)
        return is_made

    def _add(self, send: Send) -> Steps[None]:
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
            yield from _atomically(_set_up())
            yield from self._require_version()
            yield statement, first
        yield from self._require_version()
        for row in others:
            yield statement, row

    def _require_version(self) -> Steps[None]:
        [(version,)] = yield "SELECT max(version) FROM nexus_schema", ()
        if version != schema.VERSION:
            cure = "start a worker, which upgrades it" if version == 1 else "upgrade nexus-trio"
            raise ConfigurationError(
                f"{self._path} has schema version {version!r}, but this nexus-trio writes version "
                f"{schema.VERSION}; {cure}"
            )


def _set_up() -> Steps[None]:
    yield "CREATE TABLE IF NOT EXISTS nexus_schema (version INTEGER NOT NULL)", ()
    if not (yield "SELECT 1 FROM nexus_schema", ()):
        for statement in schema.CREATION[1:]:
            yield statement, ()


def _atomically(steps: Steps[T]) -> Steps[T]:
    """Outside a transaction, a savepoint is one."""
    yield "SAVEPOINT nexus", ()
    try:
        result = yield from steps
    except Exception:
        yield "ROLLBACK TO nexus", ()
        yield "RELEASE nexus", ()
        raise
    yield "RELEASE nexus", ()
    return result
