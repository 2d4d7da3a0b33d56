"""The failed store: a table beside the queue's, so that moving a message is atomic."""

import re
from collections.abc import Collection, Sequence

from ...messenger.failed import PAGE_BYTES, PAGE_MESSAGES, FailedMessage, FailedStore
from .installation import FAILED, Installation
from .link import Link
from .wire import read_headers, to_array


class FailedTable(FailedStore):
    def __init__(
        self, link: Link, installation: Installation, queue: str, ids: Collection[str] | None
    ) -> None:
        self._link = link
        self._installation = installation
        self._table = f"{installation.prefix}.nexus_failed"
        self._queue = queue
        self._ids = None if ids is None else _numbers(ids)
        self._after = self._last = 0

    async def begin(self) -> None:
        """Leave out what is requeued and parked again, or retrying everything might never end."""
        await self._installation.require(FAILED, self._link)
        [self._last] = await self._link.call(
            f"SELECT coalesce(max(id), 0) FROM {self._table} WHERE queue = %s", [self._queue]
        )

    async def next_page(self) -> Sequence[FailedMessage]:
        rows = await self._link.rows(
            f"""SELECT id, body, headers, key, error, traceback, attempts,
                date_part('epoch', failed_at), message_id, sent_at
            FROM (
                SELECT *, sum(size) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - size AS before
                FROM {self._table} WHERE queue = %s AND id > %s AND id <= %s
                    AND (%s::bigint[] IS NULL OR id = ANY (%s::bigint[]))
                ORDER BY id LIMIT {PAGE_MESSAGES}
            ) AS page WHERE before < {PAGE_BYTES} ORDER BY id""",
            (self._queue, self._after, self._last, self._ids, self._ids),
            size=PAGE_BYTES,
        )
        if rows:
            self._after = rows[-1][0]
        return [
            FailedMessage(
                str(id), body, read_headers(headers), key, error.decode(errors="replace"),
                traceback.decode(errors="replace"), attempts, at, message_id=name, sent_at=sent_at,
            )
            for id, body, headers, key, error, traceback, attempts, at, name, sent_at in rows
        ]  # fmt: skip

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._count(
            f"SELECT {self._installation.prefix}.nexus_requeue(%s, %s)", messages
        )

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        delete = f"DELETE FROM {self._table} WHERE queue = %s AND id = ANY (%s) RETURNING 1"
        return await self._count(f"WITH gone AS ({delete}) SELECT count(*) FROM gone", messages)

    async def _count(self, query: str, messages: Sequence[FailedMessage]) -> int:
        [count] = await self._link.call(query, (self._queue, _numbers([m.id for m in messages])))
        return int(count)


def _numbers(ids: Collection[str]) -> str:
    return to_array([int(id) for id in ids if re.fullmatch("[1-9][0-9]{0,17}", id)])
