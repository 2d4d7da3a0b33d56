"""The queue's SQL. Each method is one transaction, and runs in the database's thread.

Python gives up the GIL at each step of a statement and must then win it back, so a batch goes
into one statement, as a JSON array, wherever it can.
"""

import functools
import itertools
import math
import operator
import secrets
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from sqlite3 import Connection
from typing import Any

import msgspec

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from .schema import BEHIND, LEASED, NO_EXPIRY, NO_LEASE, READY

IN_IDS = "id IN (SELECT value FROM json_each(?))"

_COLUMNS = "id, CAST(body AS BLOB), CAST(headers AS BLOB), key, attempts, suspect"
_INSERT = f"""
    INSERT INTO nexus_messages (queue, key, headers, body, state) VALUES (?1, ?2, ?3, ?4,
        CASE WHEN ?2 IS NOT NULL AND EXISTS (
            SELECT 1 FROM nexus_messages WHERE queue = ?1 AND key = ?2
        ) THEN {BEHIND} ELSE {READY} END)"""
_HAND_BACK = f"""
    UPDATE nexus_messages AS this SET lease = {NO_LEASE}, expires = {NO_EXPIRY}, state =
        CASE WHEN key IS NOT NULL AND EXISTS (
            SELECT 1 FROM nexus_messages
            WHERE queue = this.queue AND key = this.key AND id < this.id
        ) THEN {BEHIND} ELSE {READY} END"""
_ARE_READY = f"queue = :queue AND state = {READY} AND expires = {NO_EXPIRY}"
_HAVE_EXPIRED = f"queue = :queue AND state = {LEASED} AND expires <= :now"
_ARE_DUE = "queue = :queue AND due <= :now"
_READY_ROWS = f"SELECT {_COLUMNS} FROM nexus_messages WHERE {_ARE_READY} ORDER BY id LIMIT :limit"
# Up to :share rows behind each of :heads. CROSS JOIN fixes the order in which tables are read.
_ROWS_BEHIND = f"""
    SELECT state, {_COLUMNS} FROM nexus_messages WHERE id IN (
        SELECT follower.id FROM json_each(:heads)
        CROSS JOIN nexus_messages AS head ON head.id = value
        CROSS JOIN nexus_messages AS follower ON follower.id IN (
            SELECT id FROM nexus_messages
            WHERE queue = head.queue AND key = head.key AND id > head.id ORDER BY id LIMIT :share
        )
    ) ORDER BY id"""

_LARGE_FETCH, _DEPTH = 256, 8

_lease_of = operator.attrgetter("receipt")
_decode_headers = msgspec.json.Decoder(dict[str, Any]).decode


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def read_headers(raw: bytes) -> dict[str, Any]:
    try:
        return _decode_headers(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        # Written by hand. An unknown type gets it parked, where an error would stop the queue.
        return {"type": "(unreadable headers)"}


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")  # a reader that turns writer may fail without waiting
        yield


class Queue:
    """One named queue in the file, as one transport sees it."""

    def __init__(self, name: str, lease_seconds: float) -> None:
        self.name = name
        self._lease_seconds = lease_seconds
        # Each fetch has its own lease number, from a range that is this transport's.
        self._first_lease = self._last_lease = (secrets.randbits(30) + 1) << 32

    def insert(self, db: Connection, batch: Sequence[Outgoing], delay: float) -> None:
        rows = ((self.name, m.key, to_json(dict(m.headers)), m.body) for m in batch)
        # Only a send waits for the disk. An ack that a power cut undoes is merely a repeat.
        db.execute("PRAGMA synchronous = FULL")
        try:
            with transaction(db):
                if delay:
                    due = time.time() + delay
                    db.executemany(
                        "INSERT INTO nexus_delayed (queue, key, headers, body, due)"
                        " VALUES (?, ?, ?, ?, ?)",
                        ((*row, due) for row in rows),
                    )
                else:
                    self.append(db, rows)
        finally:
            db.execute("PRAGMA synchronous = NORMAL")

    def append(self, db: Connection, rows: Iterable[tuple[Any, ...]]) -> None:
        """Add (queue, key, headers, body) rows, behind the delayed ones that are due by now."""
        now = self._now()
        due = db.execute(
            f"SELECT queue, key, headers, body FROM nexus_delayed WHERE {_ARE_DUE}"
            " ORDER BY due, id",
            now,
        )
        db.executemany(_INSERT, itertools.chain(due, rows))
        db.execute(f"DELETE FROM nexus_delayed WHERE {_ARE_DUE}", now)

    def take(self, db: Connection, limit: int, max_bytes: int) -> list[Delivery]:
        if limit <= 0 or max_bytes <= 0:
            return []
        # Look before locking, so that idle workers are in nobody's way.
        [(ready, expired, due)] = db.execute(
            f"""SELECT EXISTS (SELECT 1 FROM nexus_messages WHERE {_ARE_READY}),
                EXISTS (SELECT 1 FROM nexus_messages WHERE {_HAVE_EXPIRED}),
                EXISTS (SELECT 1 FROM nexus_delayed WHERE {_ARE_DUE})""",
            self._now(),
        ).fetchall()
        if not (ready or expired or due):
            return []
        with transaction(db):
            if expired:
                db.execute(f"{_HAND_BACK}, suspect = 1 WHERE {_HAVE_EXPIRED}", self._now())
            if due:
                self.append(db, ())
            rows = self._choose(db, limit, max_bytes)
            self._last_lease = lease = self._last_lease + 1
            those, values = _those([row[0] for row in rows])
            db.execute(
                f"UPDATE nexus_messages SET state = {LEASED}, lease = ?, expires = ? WHERE {those}",
                (lease, time.time() + self._lease_seconds, *values),
            )
        read = functools.cache(read_headers)  # most rows repeat them
        return [
            Delivery(id, body, read(headers), key, attempts, suspect == 1, lease)
            for id, body, headers, key, attempts, suspect in rows
        ]

    def _choose(self, db: Connection, limit: int, max_bytes: int) -> list[Any]:
        """The oldest ready rows, and some of the rows behind them on their keys."""
        chosen = _Rows(limit, max_bytes)
        # Settling a key writes a page of the index, for one of its messages as for several. So
        # a large fetch takes fewer keys, and more of each: nobody else could have taken those.
        first = limit // _DEPTH if limit >= _LARGE_FETCH else limit
        with closing(db.execute(_READY_ROWS, {"queue": self.name, "limit": limit})) as ready:
            chosen.extend(itertools.islice(ready, first))
            heads = [row[0] for row in chosen.rows if row[3] is not None]
            if heads and not chosen.full:
                all_seen = len(chosen.rows) < first
                share = (
                    math.ceil((limit - len(chosen.rows)) / len(heads)) if all_seen else _DEPTH - 1
                )
                with closing(_rows_behind(db, heads, share)) as behind:
                    chosen.extend(behind)
            chosen.extend(ready)
        return sorted(chosen.rows) if heads else chosen.rows

    def ack(self, db: Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        by_lease = itertools.groupby(sorted(deliveries, key=_lease_of), _lease_of)
        with transaction(db):
            lost = {d for lease, same in by_lease for d in _delete(db, lease, list(same))}
        return [delivery for delivery in deliveries if delivery in lost] if lost else []

    def park(self, db: Connection, failures: Sequence[Failure]) -> list[Delivery]:
        by_delivery = {failure.delivery: failure for failure in failures}
        with transaction(db):
            ours, lost = _sort(db, list(by_delivery))
            db.executemany(
                """INSERT INTO nexus_failed
                    (id, queue, key, headers, body, failed_at, attempts, error, traceback)
                SELECT id, queue, key, headers, body, ?, ?, ?, ?
                FROM nexus_messages WHERE id = ?""",
                (
                    (time.time(), d.attempts, by_delivery[d].error, by_delivery[d].traceback, d.id)
                    for d in ours
                ),
            )
            db.execute(f"DELETE FROM nexus_messages WHERE {IN_IDS}", (_ids(ours),))
        return lost

    def release(self, db: Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with transaction(db):
            ours, lost = _sort(db, deliveries)
            for state, same in itertools.groupby(ours, lambda d: (d.attempts, d.suspect)):
                db.execute(
                    f"{_HAND_BACK}, attempts = ?, suspect = ? WHERE {IN_IDS}", (*state, _ids(same))
                )
        return lost

    def release_all(self, db: Connection) -> None:
        held = f"queue = ? AND state = {LEASED} AND lease > ? AND lease <= ?"
        values = (self.name, self._first_lease, self._last_lease)
        if db.execute(f"SELECT 1 FROM nexus_messages WHERE {held} LIMIT 1", values).fetchall():
            db.execute(f"{_HAND_BACK} WHERE {held}", values)

    def renew(self, db: Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with transaction(db):
            ours, lost = _sort(db, deliveries)
            db.execute(
                f"UPDATE nexus_messages SET expires = ? WHERE {IN_IDS}",
                (time.time() + self._lease_seconds, _ids(ours)),
            )
        return lost

    def record_attempts(self, db: Connection, attempts: Mapping[Delivery, int]) -> None:
        with transaction(db):
            db.executemany(
                "UPDATE nexus_messages SET attempts = ? WHERE id = ? AND lease = ?",
                ((count, delivery.id, delivery.receipt) for delivery, count in attempts.items()),
            )

    def statistics(self, db: Connection) -> TransportStatistics:
        [(queued, in_flight, later, due, failed)] = db.execute(
            f"""SELECT (SELECT count(*) FROM nexus_messages WHERE queue = :queue),
                (SELECT count(*) FROM nexus_messages
                    WHERE queue = :queue AND state = {LEASED} AND expires > :now),
                (SELECT count(*) FROM nexus_delayed WHERE queue = :queue AND due > :now),
                (SELECT count(*) FROM nexus_delayed WHERE {_ARE_DUE}),
                (SELECT count(*) FROM nexus_failed WHERE queue = :queue)""",
            self._now(),
        ).fetchall()
        return TransportStatistics(queued - in_flight + due, later, in_flight, failed)

    def _now(self) -> dict[str, Any]:
        return {"queue": self.name, "now": time.time()}


class _Rows:
    """Rows, up to a count and a size."""

    def __init__(self, limit: int, max_bytes: int) -> None:
        self.rows: list[Any] = []
        self.full = False
        self._limit = limit
        self._bytes_left = max_bytes

    def extend(self, more: Iterable[Any]) -> None:
        rows, left = self.rows, self._bytes_left
        for row in itertools.islice(more, 0 if self.full else self._limit - len(rows)):
            rows.append(row)
            if (left := left - len(row[1] or b"")) <= 0:
                break
        self._bytes_left = left
        self.full = left <= 0 or len(rows) == self._limit


def _rows_behind(db: Connection, heads: list[int], share: int) -> Generator[Any, None, None]:
    interrupted = set()  # keys with a row still leased, which no later row may pass
    with closing(db.execute(_ROWS_BEHIND, {"heads": to_json(heads), "share": share})) as cursor:
        for row in cursor:
            if row[0] != BEHIND:
                interrupted.add(row[4])
            elif row[4] not in interrupted:
                yield row[1:]


def _delete(db: Connection, lease: int, deliveries: list[Delivery]) -> list[Delivery]:
    """Returns those that are no longer under `lease`. A count shows that there are none."""
    those, values = _those([delivery.id for delivery in deliveries])
    ours, values = f"FROM nexus_messages WHERE {those} AND lease = ?", (*values, lease)
    [(count,)] = db.execute(f"SELECT count(*) {ours}", values).fetchall()
    lost = [] if count == len(deliveries) else _sort(db, deliveries)[1]
    db.execute(f"DELETE {ours}", values)
    return lost


def _those(ids: list[Any]) -> tuple[str, tuple[Any, ...]]:
    """A condition for these ids. Most batches are one run, which needs no look-up for each."""
    if ids and ids == list(range(ids[0], ids[0] + len(ids))):
        return "id BETWEEN ? AND ?", (ids[0], ids[-1])
    return IN_IDS, (to_json(ids),)


def _ids(deliveries: Iterable[Delivery]) -> str:
    return to_json([delivery.id for delivery in deliveries])


def _sort(db: Connection, deliveries: Sequence[Delivery]) -> tuple[list[Delivery], list[Delivery]]:
    """The deliveries whose lease is still ours, and the others."""
    [(ids, leases)] = db.execute(
        f"SELECT json_group_array(id), json_group_array(lease) FROM nexus_messages WHERE {IN_IDS}",
        (_ids(deliveries),),
    ).fetchall()
    lease_of = dict(zip(msgspec.json.decode(ids), msgspec.json.decode(leases), strict=True)).get
    lost = [delivery for delivery in deliveries if lease_of(delivery.id) != delivery.receipt]
    ours = [d for d in deliveries if lease_of(d.id) == d.receipt] if lost else list(deliveries)
    return ours, lost
