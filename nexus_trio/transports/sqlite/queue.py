"""The queue's operations. Each is one transaction, and runs in the database's thread."""

import itertools
import math
import operator
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from . import clock, sweeps
from .connection import Connection
from .fetch import Fetch
from .lock import Urgency
from .reader import Reader
from .schema import BEHIND, DEFERRED, LEASED, NO_LEASE, NO_TIME, READY, state_at_the_back
from .sql import IN_IDS, among, to_json
from .sweeps import DUE_DELAYS, DUE_RETRIES, EXPIRED_LEASES, HAND_BACK, LEASES_OF_AN_EARLIER_BOOT

_SENT = "queue, key, type, message_id, sent_at, headers, body"
_INSERT = f"""INSERT OR FAIL INTO nexus_messages ({_SENT}, state)
    SELECT *, {state_at_the_back("column1", "column2")} FROM (VALUES {{}})"""
_ROW = "(?, ?, ?, ?, ?, ?, ?)"
INSERT_ONE = _INSERT.format(_ROW)
# One statement for many rows costs less, but SQLite copies them all first.
_CHUNK_ROWS, _CHUNK_BYTES = 50, 2**16
_INSERT_CHUNK = _INSERT.format(", ".join([_ROW] * _CHUNK_ROWS))
INSERT_DELAYED = f"INSERT OR FAIL INTO nexus_delays ({_SENT}, due) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_DEFER = f"UPDATE OR FAIL nexus_messages AS this SET lease = {NO_LEASE}, state = {DEFERRED}"
_KEEP = "UPDATE OR FAIL nexus_messages AS this SET renewed = renewed"

_LONGEST_WAIT = 1e12  # JSON has no infinity

_id_of, _lease_of = operator.attrgetter("id"), operator.attrgetter("receipt")

#: Each send is its messages, and their due time if they have a delay.
_Sends = Iterable[tuple[Sequence[Outgoing], float | None]]


class Queue:
    """One named queue in the file, as one transport sees it."""

    def __init__(self, name: str, lease_seconds: float) -> None:
        self.name = name
        #: The last `take` left rows that are overdue, so the next may find more.
        self.is_catching_up = False
        self._lease_seconds = lease_seconds
        # Each fetch has its own lease number, from a range that is this transport's. They are
        # negative, which tells them from those of format 1.
        self._first_lease = self._last_lease = -(secrets.randbits(29) + 2) << 32
        # No connection outlives a reboot, so one that has seen no earlier boot's lease never will.
        self._checked_for_a_reboot: Connection | None = None
        self._reader: Reader | None = None

    def insert(self, db: Connection, sends: _Sends) -> None:
        with db.senders_transaction():
            self.add(db, sends)

    def add(self, db: Connection, sends: _Sends) -> None:
        """In the caller's transaction."""
        at_once: list[Outgoing] = []
        for batch, due in sends:
            if due is None:
                at_once += batch
            else:
                db.executemany(INSERT_DELAYED, ((*row, due) for row in rows_of(self.name, batch)))
        if at_once:
            sweeps.let_a_few_delays_in(db, self.name)
        for start in range(0, len(at_once), _CHUNK_ROWS):
            self._append(db, at_once[start : start + _CHUNK_ROWS])
        db.disk.leave_the_reserve(db.growth())

    def take(
        self, db: Connection, limit: int, max_bytes: int, skip: Collection[str]
    ) -> list[Delivery]:
        self.is_catching_up = False
        if limit <= 0 or max_bytes <= 0:
            return []
        # Look before locking, so that idle workers are in nobody's way.
        fetch, overdue = Fetch(db, self.name, skip), self._overdue(db)
        if not (overdue or fetch.finds_any()):
            return []
        with db.transaction(Urgency.LOW):
            unfinished = [kind for kind in overdue if sweeps.sweep(db, self.name, kind)]
            self._last_lease = lease = self._last_lease + 1
            deliveries = self._reader_of(db).read(fetch.choose(limit), max_bytes, lease)
            deliveries.sort(key=_id_of)
            those, values = among(list(map(_id_of, deliveries)))
            db.execute(
                f"""UPDATE OR FAIL nexus_messages
                SET state = {LEASED}, lease = ?, renewed = ?, deadline = ? WHERE {those}""",
                (lease, *self._lease_times(), *values),
            )
        self.is_catching_up = bool(unfinished)
        return deliveries

    def has_work(self, db: Connection, skip: Collection[str]) -> bool:
        """Whether `take` would do anything. This needs no lock."""
        return bool(self._overdue(db)) or Fetch(db, self.name, skip).finds_any()

    def ack(self, db: Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with db.transaction():
            deleted = 0
            for lease, same in itertools.groupby(sorted(deliveries, key=_lease_of), _lease_of):
                those, values = among(list(map(_id_of, same)))
                deleted += db.execute(
                    f"DELETE FROM nexus_messages WHERE {those} AND lease = ?", (*values, lease)
                ).rowcount
            if deleted == len(deliveries):
                return []
            db.rollback()  # to find out which were lost, which is too rare to ask beforehand
        with db.transaction():
            ours, lost = _split_by_lease(db, deliveries)
            db.execute(f"DELETE FROM nexus_messages WHERE {IN_IDS}", (_ids(ours),))
        return lost

    def park(self, db: Connection, failures: Sequence[Failure]) -> list[Delivery]:
        by_delivery = {failure.delivery: failure for failure in failures}
        copied = "id, queue, key, headers, body, sent_at, message_id"
        with db.transaction():
            ours, lost = _split_by_lease(db, list(by_delivery))
            now = clock.wall()
            db.executemany(
                f"""INSERT OR FAIL INTO nexus_failed
                    ({copied}, failed_at, attempts, error, traceback)
                SELECT {copied}, ?, ?, ?, ? FROM nexus_messages WHERE id = ?""",
                (
                    (now, d.attempts, by_delivery[d].error, by_delivery[d].traceback, d.id)
                    for d in ours
                ),
            )
            db.execute(f"DELETE FROM nexus_messages WHERE {IN_IDS}", (_ids(ours),))
        return lost

    # In these three, each delivery's `delay` counts from `now`, however long the lock takes.

    def release(self, db: Connection, deliveries: Sequence[Delivery], now: float) -> list[Delivery]:
        return _store(db, HAND_BACK, {d: d.attempts for d in deliveries}, now)

    def defer(self, db: Connection, deliveries: Sequence[Delivery], now: float) -> list[Delivery]:
        return _store(db, _DEFER, {d: d.attempts for d in deliveries}, now)

    def record_attempts(self, db: Connection, attempts: Mapping[Delivery, int], now: float) -> None:
        _store(db, _KEEP, attempts, now)

    def release_all(self, db: Connection) -> None:
        held = f"queue = ? AND state = {LEASED} AND lease > ? AND lease <= ?"
        values = (self.name, self._first_lease, self._last_lease)
        if self._last_lease == self._first_lease:
            return
        if db.execute(f"SELECT 1 FROM nexus_messages WHERE {held} LIMIT 1", values).fetchall():
            with db.transaction():
                db.execute(f"{HAND_BACK} WHERE {held}", values)

    def renew(self, db: Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with db.transaction(Urgency.HIGH):
            ours, lost = _split_by_lease(db, deliveries)
            db.execute(
                f"UPDATE OR FAIL nexus_messages SET renewed = ?, deadline = ? WHERE {IN_IDS}",
                (*self._lease_times(), _ids(ours)),
            )
        return lost

    def statistics(self, db: Connection) -> TransportStatistics:
        def count(*sources: str) -> str:
            return " + ".join(f"(SELECT count(*) FROM {source})" for source in sources)

        in_state = "nexus_messages WHERE queue = :queue AND state ="
        ready = count(f"{in_state} {READY}", f"{in_state} {BEHIND}", DUE_RETRIES, DUE_DELAYS)
        delayed = count(
            f"{in_state} {DEFERRED} AND due > :now",
            "nexus_delays WHERE queue = :queue AND due > :now",
        )
        [(free, later, leased, lapsed, failed)] = db.execute(
            f"""SELECT {ready}, {delayed}, {count(f"{in_state} {LEASED}")},
                {count(EXPIRED_LEASES, LEASES_OF_AN_EARLIER_BOOT)},
                {count("nexus_failed WHERE queue = :queue")}""",
            sweeps.moment(self.name),
        ).fetchall()
        return TransportStatistics(free + lapsed, later, leased - lapsed, failed)

    def _append(self, db: Connection, chunk: Sequence[Outgoing]) -> None:
        if len(chunk) == _CHUNK_ROWS and sum(len(m.body or b"") for m in chunk) <= _CHUNK_BYTES:
            db.execute(
                _INSERT_CHUNK, list(itertools.chain.from_iterable(rows_of(self.name, chunk)))
            )
        else:
            db.executemany(INSERT_ONE, rows_of(self.name, chunk))

    def _reader_of(self, db: Connection) -> Reader:
        if self._reader is None or self._reader.db is not db:
            self._reader = Reader(db)
        return self._reader

    def _overdue(self, db: Connection) -> list[str]:
        kinds = [EXPIRED_LEASES, DUE_RETRIES, DUE_DELAYS]
        if self._checked_for_a_reboot is not db:
            kinds.append(LEASES_OF_AN_EARLIER_BOOT)
        found = sweeps.overdue(db, self.name, kinds)
        if LEASES_OF_AN_EARLIER_BOOT not in found:
            self._checked_for_a_reboot = db
        return found

    def _lease_times(self) -> tuple[float, float]:
        """When a lease that is written now begins and ends."""
        now = clock.uptime()
        return now, now + self._lease_seconds


def rows_of(queue: str, batch: Sequence[Outgoing]) -> Iterator[tuple[Any, ...]]:
    """The values for `INSERT_ONE`."""
    for message in batch:
        name = message.headers.get("type")
        yield (
            queue, message.key, name if isinstance(name, str) else "", message.message_id,
            message.sent_at, to_json(dict(message.headers)), message.body,
        )  # fmt: skip


def _store(
    db: Connection, update: str, attempts: Mapping[Delivery, int], now: float
) -> list[Delivery]:
    """Run `update` on the rows that are still ours, and save what their deliveries say."""
    with db.transaction():
        ours, lost = _split_by_lease(db, list(attempts))
        alike: defaultdict[tuple[Any, ...], dict[Any, float]] = defaultdict(dict)
        for d in ours:
            suspect, name = (None, None) if update is _KEEP else (d.suspect, d.type_name)
            alike[attempts[d], d.crashes, suspect, name][d.id] = _due(d.delay, now)
        # Jitter gives each row its own due time. UPDATE FROM would need SQLite 3.33.
        db.execute("CREATE TEMP TABLE IF NOT EXISTS dues (id INTEGER PRIMARY KEY, due REAL)")
        for values, dues in alike.items():
            db.execute("INSERT INTO dues SELECT key, value FROM json_each(?)", (to_json(dues),))
            db.execute(
                f"""{update}, attempts = ?, crashes = ?, suspect = ifnull(?, suspect),
                    type = ifnull(?, type), due = (SELECT due FROM dues WHERE id = this.id)
                WHERE id IN (SELECT id FROM dues)""",
                values,
            )
            db.execute("DELETE FROM dues")
    return lost


def _due(delay: float, now: float) -> float:
    return math.ceil((now + min(delay, _LONGEST_WAIT)) * 1000) / 1000 if delay > 0 else NO_TIME


def _ids(deliveries: Iterable[Delivery]) -> str:
    return to_json([delivery.id for delivery in deliveries])


def _split_by_lease(
    db: Connection, deliveries: Sequence[Delivery]
) -> tuple[list[Delivery], list[Delivery]]:
    """The deliveries whose lease is still ours, and the others."""
    [(ids, leases)] = db.execute(
        f"SELECT json_group_array(id), json_group_array(lease) FROM nexus_messages WHERE {IN_IDS}",
        (_ids(deliveries),),
    ).fetchall()
    lease_of = dict(zip(msgspec.json.decode(ids), msgspec.json.decode(leases), strict=True)).get
    lost = [delivery for delivery in deliveries if lease_of(delivery.id) != delivery.receipt]
    ours = [d for d in deliveries if lease_of(d.id) == d.receipt] if lost else list(deliveries)
    return ours, lost
