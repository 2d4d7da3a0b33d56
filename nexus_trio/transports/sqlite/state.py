"""The shared state of a queue, in a table that is made when it is first needed."""

from collections.abc import Callable, Mapping, Sequence

from ...messenger.envelope import Outgoing
from ...messenger.state import SharedState, Swap
from . import clock
from .connection import Connection
from .database import Database
from .queue import Queue
from .schema import ENTRIES_TABLE
from .sql import to_json

#: It takes the queue, the name, the value, when it expires, and the time now.
SET_IF_ABSENT = """INSERT INTO nexus_entries (queue, name, value, expires) VALUES (?, ?, ?, ?)
    ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value, expires = excluded.expires
    WHERE expires <= ?"""
_SET = "INSERT OR REPLACE INTO nexus_entries (queue, name, value, expires) VALUES (?, ?, ?, ?)"
_READ = """SELECT name, value FROM nexus_entries
    WHERE queue = ? AND name IN (SELECT value FROM json_each(?)) AND expires > ?"""
_PRUNE_ROWS = 1000
_EXPIRED = f"SELECT rowid FROM nexus_entries WHERE expires <= ? LIMIT {_PRUNE_ROWS}"


class SqliteState(SharedState):
    def __init__(self, database: Database, queue: Queue, on_sent: Callable[[], None]) -> None:
        self._call = database.call
        self._queue = queue
        self._on_sent = on_sent

    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map((await self._call(self._read, names)).get, names))

    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None:
        await self._call(self._write, entries, seconds)

    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        if is_made := await self._call(self._swap, swap, batch, delay):
            self._on_sent()
        return is_made

    async def prune(self) -> bool:
        return await self._call(_prune)

    # In the thread

    def _read(self, db: Connection, names: Sequence[str]) -> dict[str, bytes]:
        if not _has_table(db):
            return {}
        return dict(db.execute(_READ, (self._queue.name, to_json(names), clock.wall())).fetchall())

    def _write(self, db: Connection, entries: Mapping[str, bytes], seconds: float) -> None:
        with db.transaction():
            self._set(db, entries, seconds)

    def _swap(self, db: Connection, swap: Swap, batch: Sequence[Outgoing], delay: float) -> bool:
        with db.senders_transaction():
            if self._read(db, [swap.name]).get(swap.name) != swap.expected:
                return False
            self._set(db, {swap.name: swap.value}, swap.seconds)
            if batch:
                self._queue.add(db, [(batch, clock.wall() + delay if delay else None)])
        return True

    def _set(self, db: Connection, entries: Mapping[str, bytes], seconds: float) -> None:
        db.execute(ENTRIES_TABLE)
        expires = clock.wall() + seconds
        db.executemany(_SET, [(self._queue.name, *each, expires) for each in entries.items()])


def _prune(db: Connection) -> bool:
    """It looks first, so that an idle worker never takes the write lock."""
    if not (
        _has_table(db)
        and db.execute(f"SELECT 1 FROM ({_EXPIRED}) LIMIT 1", [clock.wall()]).fetchall()
    ):
        return False
    with db.transaction():
        statement = f"DELETE FROM nexus_entries WHERE rowid IN ({_EXPIRED})"
        return db.execute(statement, [clock.wall()]).rowcount == _PRUNE_ROWS


def _has_table(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'nexus_entries'").fetchall())
