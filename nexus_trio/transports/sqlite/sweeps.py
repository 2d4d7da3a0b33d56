"""Acting on the leases, retries and delays that have run out.

A million can do so at once, and one writer stops all others, so each sweep takes only a slice.
"""

import itertools
from contextlib import closing
from sqlite3 import Connection
from typing import Any

from . import clock
from .schema import DEFERRED, LEASED, NO_LEASE, free_state, state_at_the_back
from .sql import among

HAND_BACK = f"""UPDATE OR FAIL nexus_messages AS this
    SET lease = {NO_LEASE}, state = {free_state("this")}"""

_OUR_SEQUENCE = "name = 'nexus_messages'"
_MOVED = "queue, due, sent_at, message_id, type, key, headers, body"

# Rows that are due together may lie far apart, and each then writes several pages.
SLICE_ROWS = 250
_SLICE_BYTES = 2 * 2**20
_ROW_SIZE = "ifnull(length(body), 0) + ifnull(length(key), 0) + length(headers)"
_FEW_DELAYS = 50

_LEASED = f"nexus_messages WHERE queue = :queue AND state = {LEASED}"
EXPIRED_LEASES = f"{_LEASED} AND deadline <= :uptime"
# The uptime starts again at each boot. An earlier boot's lease either seems to begin in the
# future, or ends within its length. The second allows for a renewal since the clock was read.
LEASES_OF_AN_EARLIER_BOOT = f"{_LEASED} AND deadline > :uptime AND renewed > :uptime + 1"
#: True of a leased row that is in either of those.
LAPSED = "(deadline <= :uptime OR renewed > :uptime + 1)"
# After an ANALYZE of a nearly empty queue, SQLite would choose to read every waiting retry.
DUE_RETRIES = f"""nexus_messages INDEXED BY nexus_messages_deferred
    WHERE queue = :queue AND state = {DEFERRED} AND due <= :now"""
DUE_DELAYS = "nexus_delays WHERE queue = :queue AND due <= :now"


def moment(queue: str) -> dict[str, Any]:
    """The parameters of the conditions above."""
    return {"queue": queue, "now": clock.wall(), "uptime": clock.uptime()}


def overdue(db: Connection, queue: str, kinds: list[str]) -> list[str]:
    """Those of the conditions above that some row meets. This needs no lock."""
    tests = ", ".join(f"EXISTS (SELECT 1 FROM {kind})" for kind in kinds)
    [found] = db.execute(f"SELECT {tests}", moment(queue)).fetchall()
    return list(itertools.compress(kinds, found))


def sweep(db: Connection, queue: str, kind: str) -> bool:
    """Put the rows of one kind that have waited longest into the queue. True if more remain."""
    time = "due" if kind in (DUE_DELAYS, DUE_RETRIES) else "deadline"
    ids, more_remain = first_slice(db, f"{kind} ORDER BY {time}, id", moment(queue), SLICE_ROWS)
    if not ids:
        return False
    those, values = among(ids)
    if kind == DUE_DELAYS:
        db.execute(
            f"""INSERT OR FAIL INTO nexus_messages (state, {_MOVED})
            SELECT {state_at_the_back("this.queue", "this.key")}, {_MOVED}
            FROM nexus_delays AS this WHERE {those} ORDER BY due, id""",
            values,
        )
        db.execute(f"DELETE FROM nexus_delays WHERE {those}", values)
    elif kind == DUE_RETRIES:
        # The place is an id that no row will get: behind all so far, and ahead of all to come.
        db.execute(f"UPDATE sqlite_sequence SET seq = seq + 1 WHERE {_OUR_SEQUENCE}")
        place = f"(SELECT seq FROM sqlite_sequence WHERE {_OUR_SEQUENCE})"
        db.execute(f"{HAND_BACK}, place = {place} WHERE {those}", values)
    else:
        db.execute(f"{HAND_BACK}, suspect = 1 WHERE {those}", values)
        # Leases that end together go together, and are no more than one renewal wrote. Otherwise a
        # holder that was only frozen could renew the rest of a key whose first row it has lost.
        db.execute(
            f"""{HAND_BACK}, suspect = 1 WHERE queue = ? AND state = {LEASED}
            AND deadline = (SELECT deadline FROM nexus_messages WHERE id = ?)""",
            (queue, ids[-1]),
        )
    return more_remain


def first_slice(
    db: Connection, source: str, values: dict[str, Any], most_rows: int
) -> tuple[list[int], bool]:
    """The ids of as many rows as one transaction should write, and whether more remain."""
    ids: list[int] = []
    total = 0
    with closing(db.execute(f"SELECT id, {_ROW_SIZE} FROM {source}", values)) as rows:
        for id, bytes_in_row in rows:
            if len(ids) == most_rows or total >= _SLICE_BYTES:
                return ids, True
            ids.append(id)
            total += bytes_in_row
    return ids, False


def let_a_few_delays_in(db: Connection, queue: str) -> None:
    """Before rows are added. Many are left to the workers, and a trigger keeps each key's order."""
    query = f"SELECT count(*) FROM (SELECT 1 FROM {DUE_DELAYS} LIMIT {_FEW_DELAYS + 1})"
    [(count,)] = db.execute(query, moment(queue)).fetchall()
    if 0 < count <= _FEW_DELAYS:
        sweep(db, queue, DUE_DELAYS)
