"""Choosing the rows of one fetch. No body is read here."""

import itertools
import math
from collections.abc import Collection
from sqlite3 import Connection

import msgspec

from .schema import BEHIND, PLACE, READY
from .sql import to_json, types_in

_ARE_READY = f"queue = :queue AND state = {READY}"
_READY_IN_ORDER = f"nexus_messages INDEXED BY nexus_messages_ready WHERE {_ARE_READY}"
_READY_BY_TYPE = f"nexus_messages INDEXED BY nexus_messages_by_type WHERE {_ARE_READY}"
_READY_TYPES = types_in(_READY_BY_TYPE)
# CROSS JOIN fixes the order in which tables are read. After an ANALYZE of a nearly empty queue,
# SQLite would walk a whole index for each head, were it not for NOT INDEXED.
_HEADS = "json_each(:heads) CROSS JOIN nexus_messages AS head NOT INDEXED ON head.id = value"
# Up to :share rows behind each head.
_FOLLOWERS = f"""{_HEADS} CROSS JOIN nexus_messages AS follower ON follower.id IN (
    SELECT id FROM nexus_messages
    WHERE queue = head.queue AND key = head.key AND id > head.id ORDER BY id LIMIT :share)"""

_LARGE_FETCH, _DEPTH = 256, 8


class Fetch:
    """The oldest ready rows, and some of the rows behind them on their keys."""

    def __init__(self, db: Connection, queue: str, skip: Collection[str]) -> None:
        self._db = db
        skipped = {f"skip{number}": name for number, name in enumerate(skip)}
        self._values = {"queue": queue, **skipped}
        self._is_wanted = f"NOT IN ({', '.join(f':{name}' for name in skipped)})"
        self._ready = _READY_IN_ORDER
        if skip:
            types = f"{_READY_TYPES} AND name {self._is_wanted}"
            self._ready = f"{_READY_BY_TYPE} AND type IN ({types})"

    def finds_any(self) -> bool:
        """This needs no lock."""
        found = self._db.execute(f"SELECT 1 FROM {self._ready} LIMIT 1", self._values)
        return bool(found.fetchall())

    def choose(self, limit: int) -> list[list[int]]:
        """Ascending runs of ids. If bytes run short, the earlier runs come first."""
        oldest = f"(SELECT id FROM {self._ready} ORDER BY {PLACE}, id LIMIT :limit)"
        ready = self._columns(["id"], oldest, limit=limit)[0]
        # Settling a key writes a page of the index, for one of its messages as for several. So
        # a large fetch takes fewer keys, and more of each: nobody else could have taken those.
        count = limit // _DEPTH if limit >= _LARGE_FETCH else limit
        first, room = ready[:count], limit - len(ready[:count])
        keyed = f"{_HEADS} WHERE head.key IS NOT NULL"
        heads = self._columns(["head.id"], keyed, heads=to_json(first))[0] if room else []
        if not heads:
            return _runs(ready)
        share = math.ceil(room / len(heads)) if len(ready) < count else _DEPTH - 1
        followers = self._followers(heads, share)[:room]
        return [*_runs(first), followers, *_runs(ready[count : limit - len(followers)])]

    def _followers(self, heads: list[int], share: int) -> list[int]:
        is_free = f"follower.state = {BEHIND} AND follower.type {self._is_wanted}"
        columns = self._columns(
            ["follower.id", "head.id", is_free], _FOLLOWERS, heads=to_json(heads), share=share
        )
        followers = []
        interrupted = set()  # keys with a row that we cannot have, which no later row may pass
        for id, head, free in sorted(zip(*columns, strict=True)):
            if not free:
                interrupted.add(head)
            elif head not in interrupted:
                followers.append(id)
        return followers

    def _columns(self, names: list[str], source: str, **values: object) -> list[list[int]]:
        arrays = ", ".join(f"json_group_array({name})" for name in names)
        query = f"SELECT {arrays} FROM {source}"
        [row] = self._db.execute(query, {**self._values, **values}).fetchall()
        return [msgspec.json.decode(array) for array in row]


def _runs(ids: list[int]) -> list[list[int]]:
    if ids == sorted(ids):
        return [ids]
    starts = [n for n in range(1, len(ids)) if ids[n] < ids[n - 1]]
    return [ids[start:end] for start, end in itertools.pairwise([0, *starts, len(ids)])]
