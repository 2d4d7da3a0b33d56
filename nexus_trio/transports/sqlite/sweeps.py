"""Acting on the leases, retries and delays that have run out.

A million can do so at once, and one writer stops all others, so each sweep takes only a slice.
"""

import bisect
import itertools
from sqlite3 import Connection
from typing import Any

import msgspec

from . import clock
from .schema import BEHIND, DEFERRED, LEASED, NO_LEASE, READY, free_state
from .sql import among

HAND_BACK = f"""UPDATE OR FAIL nexus_messages AS this
    SET lease = {NO_LEASE}, state = {free_state("this")}"""

_MOVED = "queue, due, sent_at, message_id, type, key, headers, body"

SLICE_ROWS = 1000
_SLICE_BYTES = 4 * 2**20

_LEASED = f"nexus_messages WHERE queue = :queue AND state = {LEASED}"
EXPIRED_LEASES = f"{_LEASED} AND deadline <= :uptime"
# The uptime starts again at each boot. An earlier boot's lease either seems to begin in the
# future, or ends within its length. The second allows for a renewal since the clock was read.
LEASES_OF_AN_EARLIER_BOOT = f"{_LEASED} AND deadline > :uptime AND renewed > :uptime + 1"
DUE_RETRIES = f"nexus_messages WHERE queue = :queue AND state = {DEFERRED} AND due <= :now"
DUE_DELAYS = "nexus_delays WHERE queue = :queue AND due <= :now"


def moment(queue: str) -> dict[str, Any]:
    """The parameters of the conditions above."""
    return {"queue": queue, "now": clock.wall(), "uptime": clock.uptime()}


def overdue(db: Connection, queue: str, kinds: list[str]) -> list[str]:
    """Those of the conditions above that some row meets. This needs no lock."""
    tests = ", ".join(f"EXISTS (SELECT 1 FROM {kind})" for kind in kinds)
    [found] = db.execute(f"SELECT {tests}", moment(queue)).fetchall()
    return list(itertools.compress(kinds, found))


def sweep(db: Connection, queue: str, kind: str, rows: int = SLICE_ROWS) -> bool:
    """Put the rows of one kind that have waited longest into the queue. True if more remain."""
    has_due_time = kind in (DUE_DELAYS, DUE_RETRIES)
    [(found, sizes)] = db.execute(
        f"""SELECT json_group_array(id), json_group_array(size) FROM (
            SELECT id, ifnull(length(body), 0) + ifnull(length(key), 0) + length(headers) AS size
            FROM {kind} ORDER BY {"due" if has_due_time else "deadline"}, id LIMIT {rows + 1}
        )""",
        moment(queue),
    ).fetchall()
    totals = list(itertools.accumulate(msgspec.json.decode(sizes)))
    ids = msgspec.json.decode(found)[: min(rows, bisect.bisect(totals, _SLICE_BYTES) + 1)]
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
    else:
        db.execute(f"{HAND_BACK}{'' if has_due_time else ', suspect = 1'} WHERE {those}", values)
    return len(ids) < len(totals)


def state_at_the_back(queue: str, key: str) -> str:
    """SQL for the state of a new row. A trigger would set it, but by writing the row again."""
    return f"""CASE WHEN {key} IS NOT NULL AND EXISTS (
        SELECT 1 FROM nexus_messages WHERE queue = {queue} AND key = {key}
    ) THEN {BEHIND} ELSE {READY} END"""
