"""`send(connection=)`: a message that is queued only if the program's transaction commits."""

from collections.abc import Mapping

from ..._util.errors import ConfigurationError
from ...messenger.sends import Send, ids_of, require_size, stamped
from ...messenger.tables import QueueTable, Steps, Transaction
from ...messenger.tracing import sending_span
from ..endpoint import Endpoint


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
