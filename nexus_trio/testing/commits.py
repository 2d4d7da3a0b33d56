"""`send(connection=)` for queues in memory: the message waits for the commit on SQLite."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import trio

from .._bridge.turns import turns
from .._util.errors import ConfigurationError
from ..messenger.tables import Steps, Transaction, creating_if_missing, file_of_connection

_CREATE = "CREATE TABLE IF NOT EXISTS nexus_test_sends (id TEXT PRIMARY KEY, unique_as TEXT)"
_INSERT = "INSERT INTO nexus_test_sends VALUES (?, ?)"
_UNDER_WAY = "SELECT id FROM nexus_test_sends WHERE unique_as = ?"
_FIND = "SELECT 1 FROM nexus_test_sends WHERE id = ?"


class _Pending(NamedTuple):
    connection: Any
    #: Empty for a database in memory.
    file: str
    id: str
    deliver: Callable[[], None]


class Commits(trio.abc.Instrument):
    """Each send leaves a row in its transaction. Once that is over, the row tells how it ended."""

    def __init__(self) -> None:
        self._pending: list[_Pending] = []
        self._thread = threading.current_thread()

    @contextmanager
    def watching(self) -> Iterator[None]:
        trio.lowlevel.add_instrument(self)
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(self)

    def insert(
        self, transaction: Transaction, id: str, unique_as: str | None, deliver: Callable[[], None]
    ) -> Steps[bool]:
        """False if a send with that unique value is in this transaction, or just committed."""
        if transaction.dialect != "SQLite":
            raise ConfigurationError(
                "the test kit keeps every queue in memory, so a send with connection= must be on "
                "SQLite. To test it on PostgreSQL, leave out the kit and run the worker on a test "
                "database, with worker.run(until_empty=True)"
            )
        if getattr(transaction.raw, "autocommit", None) is False:
            raise ConfigurationError(
                "the test kit cannot see a commit on a connection with autocommit=False, which "
                "begins the next transaction at once: leave that option out in the test"
            )
        file = yield from file_of_connection()
        if not file and not self._can_read(transaction.raw):
            raise ConfigurationError(
                "the test kit must look into this database from its own thread: put it in a file, "
                "or use sqlite3.connect(':memory:', check_same_thread=False)"
            )
        yield from creating_if_missing(_CREATE, _INSERT, (id, unique_as))
        if unique_as is not None:
            others = {other for (other,) in (yield _UNDER_WAY, (unique_as,))}
            if any(each.id in others for each in self._pending.copy()):
                return False
        self._pending.append(_Pending(transaction.raw, file, id, deliver))
        return True

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        # While a thread has its turn, what this would find depends on that thread's speed.
        if self._pending and not ((taken := turns.get()) and taken[0].locked()):
            self.collect()

    def collect(self) -> None:
        for each in self._pending.copy():
            if (committed := _has_committed(each)) is not None:
                if committed:
                    each.deliver()
                self._pending.remove(each)

    def _can_read(self, connection: Any) -> bool:
        if not isinstance(connection, sqlite3.Connection):
            return False
        if threading.current_thread() is self._thread:
            return True
        with ThreadPoolExecutor(1) as another_thread:
            return another_thread.submit(connection.cursor).exception() is None


def _has_committed(send: _Pending) -> bool | None:
    """`None` if that cannot be told yet."""
    try:
        if send.connection.in_transaction:
            return None
    except (sqlite3.ProgrammingError, ValueError):  # it is closed
        if not send.file:
            return False
    try:
        if not send.file:
            return bool(send.connection.execute(_FIND, [send.id]).fetchall())
        with closing(sqlite3.connect(send.file, timeout=0)) as db:
            return bool(db.execute(_FIND, [send.id]).fetchall())
    except sqlite3.OperationalError as error:  # a rollback may have taken the table too
        return False if "no such table" in str(error) else None
