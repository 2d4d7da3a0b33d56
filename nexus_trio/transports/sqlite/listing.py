"""The queue as an operator sees it. All of this only reads, and so takes no lock."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import Any

from ...messenger.queued import QueuedMessage, QueueState
from ...messenger.transport import TransportStatistics
from .schema import BEHIND, DEFERRED, LEASED, PLACE, READY, TYPE_HEADER
from .sql import types_in
from .sweeps import DUE_RETRIES, LAPSED, moment

_BY_TYPE = "nexus_messages INDEXED BY nexus_messages_by_type WHERE queue = :queue AND state ="
_LEASES = f"""nexus_messages INDEXED BY nexus_messages_leased
    WHERE queue = :queue AND state = {LEASED}"""
_RETRIES = f"""nexus_messages INDEXED BY nexus_messages_deferred
    WHERE queue = :queue AND state = {DEFERRED}"""
_DELAYS = "nexus_delays INDEXED BY nexus_delays_by_due WHERE queue = :queue"
_DELAYS_BY_TYPE = "nexus_delays INDEXED BY nexus_delays_by_type WHERE queue = :queue"

#: When a message was sent or fell due. It is 0 if nobody noted that.
_SINCE = "max(ifnull(sent_at, 0), due)"
# Up to so many retries of one type are sorted. More than that are soon found among the others.
_FEW_RETRIES = 50_000

#: The time that a row is sorted by, its id, and its table.
_Found = tuple[float, int, str]


def oldest_age(db: Connection, queue: str) -> float | None:
    """This looks only at the first message of each type and state."""
    with _snapshot(db, queue) as values:
        times = [since for since, _, _ in _ready(db, values | {"type": None, "limit": 1})]
    if times and not any(times):
        return None
    return max([0.0, *(values["now"] - since for since in times if since)])


def statistics_by_type(db: Connection, queue: str) -> dict[str | None, TransportStatistics]:
    def count(source: str, type: str = "type") -> Counter[str | None]:
        counts = Counter[str | None]()
        query = f"SELECT CAST({type} AS BLOB), count(*) FROM {source} GROUP BY {type}"
        for name, number in db.execute(query, values).fetchall():
            counts[_text(name) or None] += number
        return counts

    with _snapshot(db, queue) as values:
        due_retries, due_delays = count(DUE_RETRIES), count(f"{_DELAYS_BY_TYPE} AND due <= :now")
        free = count(f"{_BY_TYPE} {READY}") + count(f"{_BY_TYPE} {BEHIND}")
        columns = (
            free + due_retries + due_delays + count(f"{_LEASES} AND {LAPSED}"),
            count(f"{_BY_TYPE} {DEFERRED}") - due_retries + count(_DELAYS_BY_TYPE) - due_delays,
            count(f"{_LEASES} AND NOT {LAPSED}"),
            count("nexus_failed WHERE queue = :queue", TYPE_HEADER),
        )
    types = dict.fromkeys(name for each in columns for name in each)
    return {name: TransportStatistics(*(each[name] for each in columns)) for name in types}


def peek(
    db: Connection, queue: str, state: QueueState, type: str | None, limit: int, max_bytes: int
) -> list[QueuedMessage]:
    search = {"ready": _ready, "in-flight": _in_flight, "delayed": _delayed}[state]
    messages = []
    with _snapshot(db, queue) as values:
        found = search(db, values | {"type": type, "limit": min(limit, 2**62)})
        for _, id, table in sorted(found)[:limit]:
            messages.append(message := _read(db, table, id, state))
            if (max_bytes := max_bytes - len(message.body or b"")) <= 0:
                break
    return messages


@contextmanager
def _snapshot(db: Connection, queue: str) -> Iterator[dict[str, Any]]:
    """Statements in this block see the file at one moment, so no message is seen twice."""
    db.execute("BEGIN")
    with db:
        db.execute("PRAGMA schema_version").fetchall()  # so that no lease is newer than the clock
        yield moment(queue)


def _ready(db: Connection, values: dict[str, Any]) -> Iterator[_Found]:
    for source in (f"{_BY_TYPE} {READY}", f"{_BY_TYPE} {BEHIND}"):
        for type in _types(db, source, values) if values["type"] is None else [values["type"]]:
            yield from _first(db, source, values | {"type": type}, _SINCE, order=PLACE)
    yield from _first(db, f"{_LEASES} AND {LAPSED}", values, _SINCE)
    yield from _first(db, f"{_retries(db, values)} AND due <= :now", values, "due")
    yield from _first(db, f"{_delays(values)} AND due <= :now", values, "due")


def _in_flight(db: Connection, values: dict[str, Any]) -> Iterator[_Found]:
    yield from _first(db, f"{_LEASES} AND NOT {LAPSED}", values, _SINCE)


def _delayed(db: Connection, values: dict[str, Any]) -> Iterator[_Found]:
    for source in (_retries(db, values), _delays(values)):
        yield from _first(db, f"{source} AND due > :now", values, "due")


def _retries(db: Connection, values: dict[str, Any]) -> str:
    """No index has both their type and their time."""
    if values["type"] is None:
        return _RETRIES
    by_type = f"{_BY_TYPE} {DEFERRED}"
    query = f"SELECT 1 FROM {by_type} AND type = :type LIMIT 1 OFFSET {_FEW_RETRIES}"
    return _RETRIES if db.execute(query, values).fetchall() else by_type


def _delays(values: dict[str, Any]) -> str:
    return _DELAYS if values["type"] is None else _DELAYS_BY_TYPE


def _types(db: Connection, source: str, values: dict[str, Any]) -> list[bytes]:
    """They are bytes, in case one is not UTF-8."""
    query = types_in(source, "CAST(name AS BLOB)")
    return [name for (name,) in db.execute(query, values).fetchall()]


def _first(
    db: Connection, source: str, values: dict[str, Any], time: str, order: str | None = None
) -> list[_Found]:
    table = source.split()[0]
    if values["type"] is not None:
        source += " AND type = CAST(:type AS TEXT)"
    query = f"SELECT {time}, id FROM {source} ORDER BY {order or time}, id LIMIT :limit"
    return [(at, id, table) for at, id in db.execute(query, values).fetchall()]


def _read(db: Connection, table: str, id: int, state: QueueState) -> QueuedMessage:
    [(name, type, sent_at, due, attempts, key, body)] = db.execute(
        f"""SELECT CAST(ifnull(message_id, id) AS BLOB), CAST(type AS BLOB), sent_at, due,
            {"attempts" if table == "nexus_messages" else 0}, CAST(key AS BLOB), CAST(body AS BLOB)
        FROM {table} WHERE id = ?""",
        (id,),
    ).fetchall()
    return QueuedMessage(
        message_id=_text(name), type=_text(type) or None, state=state, sent_at=sent_at,
        due=due if state == "delayed" else None, attempts=attempts, key=key, body=body,
    )  # fmt: skip


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
