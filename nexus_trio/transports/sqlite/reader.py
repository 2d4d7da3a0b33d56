"""Reading rows as deliveries."""

from sqlite3 import Connection
from typing import Any

import msgspec

from ...messenger.envelope import Delivery
from . import clock
from .sql import among, read_headers

# The four columns that most messages leave at their defaults share one argument.
_READ_ROW = """nexus_read_row(
    id, CAST(body AS BLOB), CAST(headers AS BLOB), CAST(key AS BLOB),
    CAST(message_id AS BLOB), sent_at,
    CASE WHEN attempts OR suspect OR crashes OR due > ?
        THEN json_array(attempts, suspect, crashes, max(due - ?, 0)) END)"""


class Reader:
    """One for each connection.

    A cursor gives up the GIL for each column of each row. So SQLite is given a function to call
    with each row instead, which is quicker.
    """

    def __init__(self, db: Connection) -> None:
        self.db = db
        self._deliveries: list[Delivery] = []
        self._lease = self._bytes_left = 0
        self._headers: dict[bytes, dict[str, Any]] = {}  # most rows repeat them
        db.create_function("nexus_read_row", 7, self._read_row)

    def read(self, groups: list[list[int]], max_bytes: int, lease: int) -> list[Delivery]:
        """The rows with these ids, one group after another, until `max_bytes` is reached."""
        self._lease, self._bytes_left, now = lease, max_bytes, clock.wall()
        try:
            for those, values in map(among, filter(None, groups)):
                query = f"SELECT 1 FROM nexus_messages WHERE {those} AND {_READ_ROW}"
                if self.db.execute(f"{query} ORDER BY id LIMIT 1", (*values, now, now)).fetchall():
                    break
            return self._deliveries
        finally:
            self._deliveries = []
            self._headers.clear()

    def _read_row(
        self,
        id: int,
        body: bytes | None,
        headers: bytes,
        key: bytes | None,
        name: bytes | None,
        sent_at: float | None,
        past: str | None,
    ) -> bool:
        """True if the batch is full."""
        size = len(headers) + (len(body) if body else 0) + (len(key) if key else 0)
        message_id = name.decode("utf-8", "replace") if name else None
        if (decoded := self._headers.get(headers)) is None:
            decoded = self._headers[headers] = read_headers(headers)
        delivery = Delivery(
            id, body, decoded, key, 0, False, self._lease, False, message_id, sent_at, size
        )
        if past:
            delivery.attempts, suspect, delivery.crashes, delivery.delay = msgspec.json.decode(past)
            delivery.suspect = bool(suspect)
        self._deliveries.append(delivery)
        self._bytes_left -= size
        return self._bytes_left <= 0
