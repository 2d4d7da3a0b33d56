"""Deleting what waits in a queue, a slice at a time, so that other writers get their turn."""

from typing import Any

from ...messenger.queued import OnRemoved
from .connection import Connection
from .database import Database
from .lock import Urgency
from .schema import LEASED, NO_TIME
from .sql import to_json
from .sweeps import LAPSED, first_slice, moment

# How many ids one step looks through, and how many rows it deletes. A step may delete more rows
# than a sweep moves, because neighbouring rows share their pages.
_STEP_IDS, _STEP_ROWS = 20_000, 1000

_CHOSEN = "queue = :queue AND (:type IS NULL OR type = :type)"
# A delayed message that falls due meanwhile gets a new id, but keeps its time.
_WAITING = f"{_CHOSEN} AND (state != {LEASED} OR {LAPSED}) AND (id <= :newest OR due != {NO_TIME})"


async def purge(database: Database, queue: str, type: str | None, on_removed: OnRemoved) -> None:
    """It goes from the back, so that no message of a key is offered just before it is deleted."""
    values = {"type": type, "newest": await database.call(_last_id, "nexus_messages")}
    # In this order, since rows move from the first table to the second.
    for table, condition in (("nexus_delays", _CHOSEN), ("nexus_messages", _WAITING)):
        start = await database.call(_last_id, table)
        while start is not None:
            count, start = await database.call(_step, queue, table, condition, values, start)
            on_removed(count)


def _step(
    db: Connection, queue: str, table: str, condition: str, values: dict[str, Any], start: int
) -> tuple[int, int | None]:
    """Returns how many it deleted, and the id to go on from."""
    unwanted = f"{table} NOT INDEXED WHERE {condition}"
    end = start - _STEP_IDS
    source = f"{unwanted} AND id <= :start AND id > :end ORDER BY id DESC"
    bounds = {"start": start, "end": end}
    ids, more_remain = first_slice(db, source, values | moment(queue) | bounds, _STEP_ROWS)
    following = _last_id(db, table, ids[-1] - 1 if more_remain else end)
    if not ids:
        return 0, following
    with db.transaction(Urgency.LOW):  # a worker may have taken some of them since
        deleted = db.execute(
            f"DELETE FROM {unwanted} AND id IN (SELECT value FROM json_each(:ids))",
            values | moment(queue) | {"ids": to_json(ids)},
        )
    # This holds no lock, and keeps the purge to the disk's pace. Otherwise each send, which waits
    # until the whole log is on the disk, would wait for all that the purge has written.
    db.checkpoint()
    return deleted.rowcount, following


def _last_id(db: Connection, table: str, at_most: int = 2**63 - 1) -> int | None:
    [(id,)] = db.execute(f"SELECT max(id) FROM {table} WHERE id <= ?", (at_most,)).fetchall()
    return None if id is None else int(id)
