"""The table `nexus_once`, in each dialect. A record that has expired counts as absent."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..._util.errors import ConfigurationError
from ...messenger.tables import Steps, Transaction, creating_if_missing, sqlstate_of

# The second constraint is only there for its index, which this way needs no statement of its own.
POSTGRESQL_TABLE = """\
CREATE TABLE IF NOT EXISTS nexus_once (
    id uuid PRIMARY KEY,
    expires timestamptz NOT NULL,
    handler text NOT NULL,
    UNIQUE (expires, id)
)"""
_POSTGRESQL_IDS = (
    "SELECT CAST(value AS uuid) AS id FROM json_array_elements_text(CAST(CAST(? AS text) AS json))"
)
_POSTGRESQL_ADD = f"""WITH added AS (
    INSERT INTO nexus_once AS old (id, expires, handler)
    SELECT id, now() + make_interval(secs => CAST(? AS float8)), CAST(? AS text)
    FROM ({_POSTGRESQL_IDS}) AS ids
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE old.expires <= now()
    RETURNING id
) SELECT CAST(id AS text) FROM added"""
_POSTGRESQL_TAKE_BACK = f"DELETE FROM nexus_once WHERE id = ANY (ARRAY({_POSTGRESQL_IDS}))"
# Under REPEATABLE READ, it is an error to meet a record that another has pruned meanwhile.
_POSTGRESQL_PRUNE = """DO $$ BEGIN
    DELETE FROM nexus_once WHERE id = ANY (ARRAY(
        SELECT id FROM nexus_once WHERE expires <= now()
        ORDER BY expires LIMIT {:d} FOR UPDATE SKIP LOCKED));
EXCEPTION WHEN serialization_failure THEN
END $$"""

_SQLITE_TABLE = """CREATE TABLE IF NOT EXISTS nexus_once (
    id TEXT PRIMARY KEY, expires REAL NOT NULL, handler TEXT NOT NULL, UNIQUE (expires, id)
) WITHOUT ROWID"""
_SQLITE_FROM = "FROM nexus_once WHERE id IN (SELECT value FROM json_each(?))"
_SQLITE_ADD = "INSERT INTO nexus_once (id, expires, handler) SELECT value, ?, ? FROM json_each(?)"
_SQLITE_PRUNE = """DELETE FROM nexus_once WHERE id IN (
    SELECT id FROM nexus_once WHERE expires <= ? ORDER BY expires LIMIT ?)"""


class Addition(NamedTuple):
    handler: str
    #: Distinct, and in order, so that two transactions cannot deadlock over them.
    ids: Sequence[str]
    remember: float
    #: For SQLite. PostgreSQL goes by the server's clock.
    now: float
    #: How many expired records to delete as well.
    to_prune: int


def add_all_or_none(transaction: Transaction, new: Addition) -> Steps[set[str]]:
    """Gives the ids that were there already. Only if there are none has it changed any record."""
    add = _on_sqlite if transaction.dialect == "SQLite" else _on_postgresql
    return add(transaction, new)


def _on_sqlite(transaction: Transaction, new: Addition) -> Steps[set[str]]:
    ids = _to_json(new.ids)
    yield from creating_if_missing(
        _SQLITE_TABLE, f"DELETE {_SQLITE_FROM} AND expires <= ?", (ids, new.now)
    )
    _require_open(transaction)
    found = yield f"SELECT id {_SQLITE_FROM}", (ids,)
    if not found:
        yield _SQLITE_ADD, (new.now + new.remember, new.handler, ids)
        if new.to_prune:
            yield _SQLITE_PRUNE, (new.now, new.to_prune)
    return {id for (id,) in found}


def _on_postgresql(transaction: Transaction, new: Addition) -> Steps[set[str]]:
    # It looks first, since an error would end the program's transaction.
    [(is_missing,)] = yield "SELECT to_regclass('nexus_once') IS NULL", ()
    _require_open(transaction)
    if is_missing:
        yield from _create_on_postgresql()
    rows = yield _POSTGRESQL_ADD, (float(new.remember), new.handler, _to_json(new.ids))
    added = [id.replace("-", "") for (id,) in rows]
    found = set(new.ids).difference(added)
    if found and added:
        yield _POSTGRESQL_TAKE_BACK, (_to_json(added),)
    elif added and new.to_prune:
        yield _POSTGRESQL_PRUNE.format(new.to_prune), ()
    return found


def _create_on_postgresql() -> Steps[None]:
    yield "SELECT 1 FROM pg_advisory_xact_lock(1853388915, 2)", ()  # others may have begun to
    try:
        yield POSTGRESQL_TABLE, ()
    except Exception as error:
        if sqlstate_of(error) not in ("42501", "3F000"):
            raise
        raise ConfigurationError(
            "ctx.once needs the table nexus_once, and the role may not create it. "
            "`nexus-trio schema APP --once` prints the SQL for that"
        ) from error


def _require_open(transaction: Transaction) -> None:
    if not transaction.is_open():
        raise ConfigurationError(
            "ctx.once needs a connection that is in a transaction, or it would protect "
            "nothing: begin one, and call ctx.once inside it"
        )


def _to_json(ids: Sequence[str]) -> str:
    return msgspec.json.encode(ids).decode()
