"""`send(connection=)`: a message that is queued only if the program's transaction commits."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import trio

from ..._util.errors import ConfigurationError
from ...messenger.sends import Send, ids_of, require_size, stamped
from ...messenger.tables import QueueTable, Steps, Transaction, file_of_connection, is_same_file
from ...messenger.tracing import sending_span
from ..endpoint import Endpoint
from .drivers import Operation

T = TypeVar("T")

LOCK_SECONDS = 5


def insert(table: QueueTable, send: Send, transaction: Transaction) -> Steps[list[str | None]]:
    require_size(send.batch, table.max_message_size)
    ids: list[str | None] = []
    with sending_span(table.attributes, len(send.batch)):
        for part, swap in send._replace(batch=stamped(send.batch)).one_by_one():
            is_queued = yield from table.insert(transaction, part, swap)
            ids += ids_of(part.batch) if is_queued else [None]
    return ids


def require_table(
    table: QueueTable | None, endpoints: Mapping[str, Endpoint], name: str
) -> QueueTable:
    # The test kit has a table for every queue, but must refuse what the real broker would.
    if table is not None and endpoints[name].can_join_transactions:
        return table
    outboxes = [outbox for outbox, each in endpoints.items() if each.forward_to == name]
    cure = (
        f"send to its outbox, with to={outboxes[0]!r}"
        if outboxes
        else f"send through an outbox: Endpoint(database_dsn, forward_to={name!r})"
    )
    raise ConfigurationError(
        f"connection= needs an endpoint on SQLite or PostgreSQL, and {name!r} is not; {cure}"
    )


class WriteLock:
    """The lock on a SQLite file that a handler's transaction holds once it has written."""

    _file = ""
    _db: Any = None

    def take(self, operation: Operation[T], transaction: Transaction) -> Steps[T]:
        if transaction.dialect == "SQLite":
            self._file, self._db = (yield from file_of_connection()), transaction.raw
        return (yield from operation(transaction))

    async def send_when_free(self, table: QueueTable | None, send: Callable[[], Awaitable[T]]) -> T:
        """A send on our own connection would wait for the handler, which waits for that send."""
        if table and table.file and is_same_file(table.file, self._file):
            # It may have committed, and a pool may have lent its connection to another call since.
            deadline = trio.current_time() + LOCK_SECONDS
            while self._is_held():
                if trio.current_time() > deadline:
                    raise ConfigurationError(
                        f"this send waits for the handler's own lock on {table.file}: "
                        "give it connection=, or send after the commit"
                    )
                await trio.sleep(0.01)
        return await send()

    def _is_held(self) -> bool:
        with suppress(Exception):  # each library has its own error for a closed connection
            # With autocommit=False it is always in a transaction, which says nothing of the lock.
            return self._db.in_transaction and getattr(self._db, "autocommit", None) is not False
        return False
