"""Sending through a running worker's own connections."""

from collections.abc import Mapping
from datetime import datetime

import trio

from .._util.errors import ConfigurationError
from ..messenger.delays import Delay, seconds_until
from ..messenger.tables import QueueTable, Send, Steps, Transaction
from ..messenger.transport import Key, Transport, encode_all
from .endpoint import Endpoint, endpoint_for
from .transactions.drivers import Operation, perform_any
from .transactions.sends import insert, require_table


class Sender:
    def __init__(
        self, endpoints: Mapping[str, Endpoint], transports: Mapping[str, Transport]
    ) -> None:
        self._endpoints = endpoints
        self.transports = transports

    async def send(
        self,
        message: object,
        *,
        to: str | None = None,
        key: Key = None,
        delay: Delay = 0,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
        connection: object = None,
    ) -> str:
        """Return the id of `message`, once the endpoint `to` has it. The trace is carried on.

        Without `to`, it goes to the endpoint that has its class among its `types`, or else to
        the only one, or to the one named "default". With your database `connection`, it is queued
        if and only if that transaction commits.
        """
        if connection is not None:
            return await perform_any(
                connection, self.inserting(message, to, key, delay, at, headers)
            )
        if not trio.lowlevel.in_trio_task():
            raise ConfigurationError(
                "this send works only inside Trio; use worker.async_producer()"
            )
        transport = self.transports[endpoint_for(self._endpoints, type(message), to)]
        return await transport.send(message, key=key, delay=delay, at=at, headers=headers)

    def table_for(self, message: object, to: str | None) -> QueueTable | None:
        return self.transports[endpoint_for(self._endpoints, type(message), to)].table()

    def inserting(
        self,
        message: object,
        to: str | None,
        key: Key,
        delay: Delay,
        at: datetime | None,
        headers: Mapping[str, str] | None,
    ) -> Operation[str]:
        """A send as work for the program's own connection. Any thread may ask."""
        name = endpoint_for(self._endpoints, type(message), to)
        transport = self.transports[name]
        table = require_table(transport.table(), self._endpoints, name)
        batch = encode_all(transport.serializer, [message], key, headers)
        send = Send([message], batch, seconds_until(delay, at))

        def operation(transaction: Transaction) -> Steps[str]:
            [id] = yield from insert(table, send, transaction)
            return id

        return operation
