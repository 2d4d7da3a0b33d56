"""The failed store: a table in the queue's own file, so that moving a message is atomic."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing

from ...messenger.failed import PAGE_MESSAGES, FailedMessage, FailedStore
from ...messenger.transport import id_set
from ..page import Page
from . import sweeps
from .connection import Connection
from .database import Database
from .queue import Queue
from .sql import IN_IDS, read_headers, to_json

_MESSAGE_ID = "ifnull(message_id, id)"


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
            SELECT id, CAST(body AS BLOB), CAST(headers AS BLOB), CAST(key AS BLOB),
                CAST({_MESSAGE_ID} AS BLOB), sent_at, error, traceback, attempts, failed_at
            FROM nexus_failed WHERE queue = ? AND {chosen}
            ORDER BY id LIMIT {PAGE_MESSAGES}"""
        page = Page()
        with closing(db.execute(query, (self._queue.name, self._after, self._last, *ids))) as rows:
            for id, body, headers, key, name, sent_at, *failure in rows:
                message = FailedMessage(
                    str(id), body, read_headers(headers), key, *failure,
                    message_id=name.decode(errors="replace"), sent_at=sent_at,
                )  # fmt: skip
                page.add(message, len(body or b"") + len(headers) + len(key or b""))
                if page.full:
                    break
        if page.messages:
            self._after = int(page.messages[-1].id)
        return page.messages

    def _take_out(self, db: Connection, messages: Sequence[FailedMessage], requeue: bool) -> int:
        chosen = f"FROM nexus_failed WHERE queue = ? AND {IN_IDS}"
        values = (self._queue.name, _numbers([message.id for message in messages]))
        with db.transaction():
            if requeue:
                sweeps.let_a_few_delays_in(db, self._queue.name)
                kept = "queue, key, headers, body, sent_at"
                db.execute(
                    f"""INSERT OR FAIL INTO nexus_messages ({kept}, message_id)
                    SELECT {kept}, {_MESSAGE_ID} {chosen} ORDER BY id""",
                    values,
                )
            return db.execute(f"DELETE {chosen}", values).rowcount


def _numbers(ids: Collection[str]) -> str:
    return to_json([int(id) for id in ids if re.fullmatch("[1-9][0-9]{0,17}", id)])
