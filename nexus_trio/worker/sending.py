"""Sending through a running worker's own connections."""

from collections.abc import Awaitable, Mapping
from typing import Any, Unpack

import trio

from .._util.errors import ConfigurationError
from .._util.logs import duration
from ..messenger.asks import ASK_SECONDS, Ask, AskCounters
from ..messenger.errors import TransportError
from ..messenger.sends import MessageOptions, Send, SendOptions, encode_send
from ..messenger.tables import Steps, Transaction
from ..messenger.transport import Transport
from .endpoint import Endpoint, endpoint_for, require_replies
from .transactions.drivers import Operation, perform_any
from .transactions.sends import insert, require_table

LOCK_SECONDS = 10


class Sender:
    def __init__(
        self, endpoints: Mapping[str, Endpoint], transports: Mapping[str, Transport]
    ) -> None:
        self._endpoints = endpoints
        self.transports = transports
        self.ask_counters = AskCounters()

    async def send(
        self,
        message: object,
        *,
        to: str | None = None,
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> str | None:
        """Return the id of `message`, once the endpoint `to` has it. The trace is carried on.

        Without `to`, it goes to the endpoint that has its class among its `types`, or else to
        the only one, or to the one named "default". With your database `connection`, it is queued
        if and only if that transaction commits. It returns `None`, and queues nothing, if its
        `unique` value was sent lately.
        """
        if connection is not None:
            return await perform_any(connection, self.inserting(message, to, options))
        _require_trio()
        transport = self.transports[self.endpoint_for(message, to)]
        [id] = await _send(transport, encode_send(transport.serializer, [message], **options))
        return id

    async def ask(
        self,
        message: object,
        *,
        reply: Any = Any,
        timeout: float = ASK_SECONDS,
        to: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> Any:
        """Send `message`, and return what its handler returns, decoded as the type `reply`.

        It raises `AskError` if the message is parked, and `TimeoutError` after `timeout` seconds.
        """
        _require_trio()
        return await self.answer_to(self.question(message, reply, timeout, to, options))

    def question(
        self, message: object, reply: Any, timeout: float, to: str | None, options: MessageOptions
    ) -> Ask:
        require_replies(self._endpoints, name := self.endpoint_for(message, to))
        send = encode_send(self.transports[name].serializer, [message], **options)
        return Ask(send, reply, timeout, name, self.ask_counters)

    async def answer_to(self, ask: Ask) -> Any:
        """Send the question, and wait for its reply."""
        transport = self.transports[ask.endpoint]
        with ask.traced():
            with trio.move_on_after(ask.timeout) as sending:
                await _send(transport, ask.question)
            if sending.cancelled_caught:
                return ask.answer(None)
            ask.sent()
            left = max(sending.deadline - trio.current_time(), 0)
            return ask.answer(await transport.replies.wait(ask.id, left))

    def endpoint_for(self, message: object, to: str | None) -> str:
        return endpoint_for(self._endpoints, type(message), to)

    def inserting(
        self, message: object, to: str | None, options: SendOptions
    ) -> Operation[str | None]:
        """A send as work for the program's own connection. Any thread may ask."""
        transport = self.transports[name := self.endpoint_for(message, to)]
        table = require_table(transport.table(), self._endpoints, name)
        send = encode_send(transport.serializer, [message], **options)

        def operation(transaction: Transaction) -> Steps[str | None]:
            [id] = yield from insert(table, send, transaction)
            return id

        return operation


def _send(transport: Transport, send: Send) -> Awaitable[list[str | None]]:
    if (table := transport.table()) is None or table.file is None:
        return transport.send_encoded(send)
    return _send_unless_locked(transport, send, table.file)


async def _send_unless_locked(transport: Transport, send: Send, file: str) -> list[str | None]:
    """Nobody can tell whose a SQLite file's lock is, and the caller's own would never be freed."""
    with trio.move_on_after(LOCK_SECONDS):
        return await transport.send_encoded(send)
    raise TransportError(
        f"the send has waited {duration(LOCK_SECONDS)} for {file}. If the handler's own "
        "transaction has locked that file, give the send connection=, or send after the commit"
    )


def _require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise ConfigurationError("this works only inside Trio; use worker.async_producer()")
