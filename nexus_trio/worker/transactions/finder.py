"""Where a producer's `send(connection=)` writes, without a lasting connection of our own."""

from collections.abc import Callable, Mapping

from ..._bridge.portal import Verdict
from ..._bridge.postbox import Callback
from ...messenger.errors import WrongDatabaseError
from ...messenger.sends import Send
from ...messenger.tables import QueueTable, Steps, Transaction
from ...messenger.transport import Transport
from ...transports.dsn import POSTGRESQL
from ...transports.opening import parse_dsn
from ..connections import Connections
from ..endpoint import Endpoint
from .sends import insert, require_table


class TableFinder:
    """It keeps each endpoint's table once it has found it."""

    def __init__(
        self, endpoints: Mapping[str, Endpoint], new_connections: Callable[[], Connections]
    ) -> None:
        self._endpoints = endpoints
        self._new_connections = new_connections
        self._tables: dict[str, QueueTable] = {}

    def known(self, name: str) -> QueueTable | None:
        """`None` if the server must be asked first."""
        if name not in self._tables:
            endpoint = self._endpoints[name]
            dsn = parse_dsn(endpoint.dsn, endpoint.options)
            if dsn.scheme in POSTGRESQL:
                return None
            from ...transports.sqlite.transport import table_at  # on use, like every transport

            table = table_at(dsn) if dsn.scheme == "sqlite" else None
            self._tables[name] = require_table(table, self._endpoints, name)
        return self._tables[name]

    def ask_the_server(self, name: str, verdict: Verdict[QueueTable]) -> Callback:
        """It disconnects afterwards, since such a program may never need a connection of ours."""

        async def ask(transport: Transport) -> QueueTable:
            table = self._tables[name] = require_table(transport.table(), self._endpoints, name)
            return table

        connections = self._new_connections()
        call_off = connections.begin(name, ask, verdict)
        connections.abandon()
        return call_off

    def insert(
        self, name: str, table: QueueTable, send: Send, transaction: Transaction
    ) -> Steps[list[str | None]]:
        try:
            return (yield from insert(table, send, transaction))
        except WrongDatabaseError:
            self._tables.pop(name, None)  # the database may have been made anew
            raise
