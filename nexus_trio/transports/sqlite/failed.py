"""The failed store: a table in the queue's own file, so that moving a message is atomic."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from sqlite3 import Connection

from ...messenger.failed import PAGE_MESSAGES, FailedMessage, FailedStore
from ...messenger.transport import id_set
from ..page import Page
from .database import Database
from .queue import IN_IDS, Queue, read_headers, to_json, transaction


class SqliteFailedStore(FailedStore):
    def __init__(
        self,
        database: Database,
        queue: Queue,
        ids: Collection[str] | None,
        on_requeue: Callable[[], None],
    ) -> None:
        self._database = database
        self._queue = queue
        self._on_requeue = on_requeue
        self._ids = None if ids is None else _numbers(id_set(ids))
        self._after = self._last = 0

    def begin(self, db: Connection) -> None:
        """Leave out what is requeued and parked again, or retrying everything might never end."""
        [(self._last,)] = db.execute("SELECT ifnull(max(id), 0) FROM nexus_failed").fetchall()

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._database.call(self._read)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        count = await self._database.call(self._take_out, messages, requeue=True)
        self._on_requeue()
        return count

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._database.call(self._take_out, messages, requeue=False)

    def _read(self, db: Connection) -> list[FailedMessage]:
        chosen, ids = "id > ? AND id <= ?", []
        if self._ids is not None:  # the plus signs keep SQLite from walking the range instead
            chosen, ids = f"+id > ? AND +id <= ? AND {IN_IDS}", [self._ids]
        query = f"""
            SELECT id, CAST(body AS BLOB), CAST(headers AS BLOB),
                key, error, traceback, attempts, failed_at
            FROM nexus_failed WHERE queue = ? AND {chosen}
            ORDER BY id LIMIT {PAGE_MESSAGES}"""
        page = Page()
        with closing(db.execute(query, (self._queue.name, self._after, self._last, *ids))) as rows:
            for id, body, headers, *rest in rows:
                page.add(
                    FailedMessage(str(id), body, read_headers(headers), *rest), len(body or b"")
                )
                if page.full:
                    break
        if page.messages:
            self._after = int(page.messages[-1].id)
        return page.messages

    def _take_out(self, db: Connection, messages: Sequence[FailedMessage], requeue: bool) -> int:
        chosen = f"FROM nexus_failed WHERE queue = ? AND {IN_IDS}"
        values = (self._queue.name, _numbers([message.id for message in messages]))
        with transaction(db):
            if requeue:
                rows = db.execute(f"SELECT queue, key, headers, body {chosen} ORDER BY id", values)
                self._queue.append(db, rows)
            return db.execute(f"DELETE {chosen}", values).rowcount


def _numbers(ids: Collection[str]) -> str:
    return to_json([int(id) for id in ids if re.fullmatch("[1-9][0-9]{0,17}", id)])
