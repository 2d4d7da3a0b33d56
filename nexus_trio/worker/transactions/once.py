"""`ctx.once`: a record, in the program's transaction, that a handler has dealt with a message."""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec
import trio

from ..._bridge.clock import time_is_virtual
from ..._util.errors import ConfigurationError, NexusError
from ...messenger.envelope import Envelope
from ...messenger.retry import root_cause
from ...messenger.tables import Steps, Transaction, sqlstate_of
from ...messenger.transport import Key, encode_key

OnceKey: TypeAlias = Key | Callable[[Any], Key]

REMEMBER_SECONDS = 7 * 86_400

# The second constraint is only there for its index, which this way needs no statement of its own.
POSTGRESQL_TABLE = """\
CREATE TABLE IF NOT EXISTS nexus_once (
    id uuid PRIMARY KEY,
    expires timestamptz NOT NULL,
    handler text NOT NULL,
    UNIQUE (expires, id)
)"""
_SQLITE_TABLE = """CREATE TABLE IF NOT EXISTS nexus_once (
    id TEXT PRIMARY KEY, expires REAL NOT NULL, handler TEXT NOT NULL, UNIQUE (expires, id)
) WITHOUT ROWID"""

# A record that has expired counts as absent, whether or not it has been pruned.
_POSTGRESQL_RECORD = """WITH recorded AS (
    INSERT INTO nexus_once AS old (id, expires, handler)
    SELECT CAST(id AS uuid), now() + make_interval(secs => CAST(? AS float8)), CAST(? AS text)
    FROM json_array_elements_text(CAST(CAST(? AS text) AS json)) AS id
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE old.expires <= now()
    RETURNING 1
) SELECT count(*) FROM recorded"""
_SQLITE_RECORD = """INSERT INTO nexus_once (id, expires, handler)
    SELECT value, ?, ? FROM json_each(?) WHERE true
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE expires <= ?"""

_PRUNE = """DELETE FROM nexus_once WHERE id IN (
    SELECT id FROM nexus_once WHERE expires <= {} ORDER BY expires LIMIT {:d} {})"""
_RECORDS_BETWEEN_PRUNES = 100

# A row's number or a Kafka offset, which a queue that is made anew gives out again.
_PLACE = re.compile(r"\d+|(?!.{8}(-.{4}){3}-).+-\d{1,6}-\d+")


class AlreadyHandledError(NexusError):
    """`ctx.once` found its record. Let this pass: it rolls back, and the message is acked."""


class _PartlyHandledError(AlreadyHandledError):
    """It fails the batch, which is run again in parts, until each part is all new or all old."""


def means_handled(error: BaseException) -> bool:
    return type(root_cause(error)) is AlreadyHandledError


class Records:
    """Those of one handler. Its calls use this from any thread."""

    def __init__(self, handler: str, remember: float, *, takes_batch: bool) -> None:
        self._handler = handler
        self._remember = min(remember, 1e12)
        self._takes_batch = takes_batch
        # The first call prunes, or a worker that is recycled often never would.
        self._since_prune = _RECORDS_BETWEEN_PRUNES
        self._virtual_clock = trio.lowlevel.current_clock() if time_is_virtual() else None

    def ids_for(self, envelopes: Sequence[Envelope], key: OnceKey) -> list[str]:
        """In order, so that two batches cannot deadlock over their records."""
        if self._takes_batch and not (key is None or callable(key)):
            raise ConfigurationError(
                "a batch may be put together differently next time, so its key must be a function "
                "of one message: ctx.once(connection, key=lambda order: order.id)"
            )
        names = (_name(each, key(each.message) if callable(key) else key) for each in envelopes)
        scope = self._handler.encode() + b"\0"
        return sorted(hashlib.blake2b(scope + name, digest_size=16).hexdigest() for name in names)

    def record(self, ids: list[str], own: set[str], transaction: Transaction) -> Steps[None]:
        """`own` has those that this call has recorded so far."""
        if not transaction.is_open:
            raise ConfigurationError(
                "ctx.once needs a connection that is in a transaction, or it would protect "
                "nothing: begin one, and call ctx.once inside it"
            )
        distinct = msgspec.json.encode(list(dict.fromkeys(ids))).decode()
        self._since_prune += len(ids)
        # Twice as many as were added, since a rollback also undoes a prune.
        to_prune = 2 * self._since_prune if self._since_prune > _RECORDS_BETWEEN_PRUNES else 0
        self._since_prune = 0 if to_prune else self._since_prune
        write = self._on_sqlite if transaction.dialect == "SQLite" else self._on_postgresql
        if (recorded := (yield from write(distinct, to_prune))) == len(ids):
            own.update(ids)
        elif not own.isdisjoint(ids):
            # That record may be uncommitted, and then an ack would lose the message.
            raise ConfigurationError("ctx.once was called twice for one message or key")
        elif recorded:
            raise _PartlyHandledError("some messages of this batch were handled before")
        else:
            raise AlreadyHandledError("this was handled before")

    def _on_sqlite(self, ids: str, to_prune: int) -> Steps[int]:
        now = time.time() + (self._virtual_clock.current_time() if self._virtual_clock else 0)
        record = _SQLITE_RECORD, (now + self._remember, self._handler, ids, now)
        # It writes before it reads: after a read, SQLite would not wait for another writer.
        try:
            yield record
        except Exception as error:
            if "no such table" not in str(error):
                raise
            yield _SQLITE_TABLE, ()
            yield record
        [(recorded,)] = yield "SELECT changes()", ()
        if to_prune:
            yield _PRUNE.format("?", to_prune, ""), (now,)
        return int(recorded)

    def _on_postgresql(self, ids: str, to_prune: int) -> Steps[int]:
        # It looks first, since an error would end the program's transaction.
        if (yield "SELECT to_regclass('nexus_once') IS NULL", ()) == [(True,)]:
            yield from _create_on_postgresql()
        [(recorded,)] = yield _POSTGRESQL_RECORD, (float(self._remember), self._handler, ids)
        if to_prune:
            yield _PRUNE.format("now()", to_prune, "FOR UPDATE SKIP LOCKED"), ()
        return int(recorded)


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


def _name(envelope: Envelope, key: Key) -> bytes:
    if (raw := encode_key(key)) is not None:
        return b"key " + raw
    id = envelope.message_id
    if _PLACE.fullmatch(id):
        id += f" {envelope.sent_at or 0:.0f}"
    elif envelope.delivery.message_id is None:
        raise ConfigurationError(
            "this message came without an id, so its redelivery could not be recognised; have its "
            "producer set one, or name it yourself: ctx.once(connection, key=...)"
        )
    return b"id " + id.encode(errors="surrogatepass")
