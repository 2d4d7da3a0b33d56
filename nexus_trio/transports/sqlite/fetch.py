"""Choosing the rows of one fetch, and reading them as deliveries."""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from sqlite3 import Connection
from typing import Any

import msgspec

from ...messenger.envelope import Delivery
from . import clock
from .schema import BEHIND, READY
from .sql import read_headers, to_json

# Each column costs Python about as much as SQLite's work for the row, so the four that most
# messages leave at their defaults share one.
_COLUMNS = """id, CAST(body AS BLOB), CAST(headers AS BLOB), key, CAST(message_id AS BLOB), sent_at,
    CASE WHEN attempts OR suspect OR crashes OR due > :now
        THEN json_array(attempts, suspect, crashes, max(due - :now, 0)) END"""
_ARE_READY = f"queue = :queue AND state = {READY}"
_READY_IN_ORDER = f"nexus_messages INDEXED BY nexus_messages_ready WHERE {_ARE_READY}"
_READY_BY_TYPE = f"nexus_messages INDEXED BY nexus_messages_by_type WHERE {_ARE_READY}"
# One look-up in the index for each type, however many rows it has.
_READY_TYPES = f"""
    WITH RECURSIVE types (name) AS (
        SELECT min(type) FROM {_READY_BY_TYPE}
        UNION ALL
        SELECT (SELECT min(type) FROM {_READY_BY_TYPE} AND type > name)
        FROM types WHERE name IS NOT NULL
    ) SELECT name FROM types"""
# Up to :share rows behind each of :heads. CROSS JOIN fixes the order in which tables are read.
_IDS_BEHIND = """
    SELECT follower.id FROM json_each(:heads)
    CROSS JOIN nexus_messages AS head ON head.id = value
    CROSS JOIN nexus_messages AS follower ON follower.id IN (
        SELECT id FROM nexus_messages
        WHERE queue = head.queue AND key = head.key AND id > head.id ORDER BY id LIMIT :share
    )"""

_LARGE_FETCH, _DEPTH = 256, 8


class Fetch:
    """The oldest ready rows, and some of the rows behind them on their keys."""

    def __init__(
        self, db: Connection, queue: str, limit: int, max_bytes: int, skip: Collection[str]
    ) -> None:
        self._db = db
        self._limit = limit
        self._bytes_left = max_bytes
        self._chosen: list[Delivery] = []
        self._read_headers = functools.cache(read_headers)  # most rows repeat them
        skipped = {f"skip{number}": name for number, name in enumerate(skip)}
        self._values = {"queue": queue, "limit": limit, **skipped}
        self._wanted = f"NOT IN ({', '.join(f':{name}' for name in skipped)})"
        self._ready = _READY_IN_ORDER
        if skip:
            types = f"{_READY_TYPES} WHERE name {self._wanted}"
            self._ready = f"{_READY_BY_TYPE} AND type IN ({types})"

    def finds_any(self) -> bool:
        """This needs no lock."""
        found = self._db.execute(f"SELECT 1 FROM {self._ready} LIMIT 1", self._values)
        return bool(found.fetchall())

    def choose(self, lease: int) -> list[Delivery]:
        chosen, limit = self._chosen, self._limit
        self._values["now"] = clock.wall()
        query = f"SELECT {_COLUMNS} FROM {self._ready} ORDER BY id LIMIT :limit"
        if self._ready != _READY_IN_ORDER:  # the types are merged by sorting, so sort only ids
            oldest = f"SELECT id FROM {self._ready} ORDER BY id LIMIT :limit"
            query = f"SELECT {_COLUMNS} FROM nexus_messages WHERE id IN ({oldest}) ORDER BY id"
        # Settling a key writes a page of the index, for one of its messages as for several. So
        # a large fetch takes fewer keys, and more of each: nobody else could have taken those.
        first = limit // _DEPTH if limit >= _LARGE_FETCH else limit
        with closing(self._db.execute(query, self._values)) as ready:
            self._add(itertools.islice(ready, first), lease)
            heads = [delivery.id for delivery in chosen if delivery.key is not None]
            if heads and self._room():
                all_seen = len(chosen) < first
                share = math.ceil(self._room() / len(heads)) if all_seen else _DEPTH - 1
                with closing(self._rows_behind(heads, share)) as behind:
                    self._add(behind, lease)
            self._add(ready, lease)
        return sorted(chosen, key=operator.attrgetter("id")) if heads else chosen

    def _room(self) -> int:
        return self._limit - len(self._chosen) if self._bytes_left > 0 else 0

    def _add(self, rows: Iterable[Any], lease: int) -> None:
        append, read, left = self._chosen.append, self._read_headers, self._bytes_left
        for id, body, headers, key, name, sent_at, past in itertools.islice(rows, self._room()):
            size = len(headers) + (len(body) if body else 0) + (len(key) if key else 0)
            message_id = name and name.decode("utf-8", "replace")
            delivery = Delivery(
                id, body, read(headers), key, 0, False, lease, False, message_id, sent_at, size
            )
            if past:
                delivery.attempts, suspect, delivery.crashes, delay = msgspec.json.decode(past)
                delivery.suspect, delivery.delay = bool(suspect), delay
            append(delivery)
            if (left := left - size) <= 0:
                break
        self._bytes_left = left

    def _rows_behind(self, heads: list[Any], share: int) -> Generator[Any, None, None]:
        query = f"""
            SELECT state = {BEHIND} AND type {self._wanted}, {_COLUMNS}
            FROM nexus_messages WHERE id IN ({_IDS_BEHIND}) ORDER BY id"""
        values = {**self._values, "heads": to_json(heads), "share": share}
        interrupted = set()  # keys with a row that we cannot have, which no later row may pass
        with closing(self._db.execute(query, values)) as cursor:
            for row in cursor:
                if not row[0]:
                    interrupted.add(row[4])
                elif row[4] not in interrupted:
                    yield row[1:]
