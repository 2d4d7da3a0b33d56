"""Sending from a program that is no worker: a web application, a script, or another loop."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, Self, TypeVar, Unpack, cast

import anyio
import trio

from .._bridge.clock import hold_the_clock
from .._bridge.portal import Begin, wait_in_asyncio, wait_in_thread, wait_in_trio
from .._util.checks import require_positive
from .._util.errors import ConfigurationError
from ..messenger.asks import ASK_SECONDS, Ask, AskCounters
from ..messenger.replies import pauses_within, reply_name
from ..messenger.sends import MessageOptions, Send, SendOptions, encode_send
from ..messenger.serializer import JsonSerializer, Serializer
from ..messenger.state import no_state
from ..messenger.tables import QueueTable
from ..messenger.transport import Transport
from ..transports.memory import MemoryTransport
from ..transports.opening import open_transport, parse_dsn
from .connections import Connections, ForkedError
from .endpoint import (
    Endpoint,
    EndpointsGiven,
    endpoint_for,
    final_endpoint,
    name_endpoints,
    require_replies,
)
from .transactions.drivers import Operation, is_async, perform, perform_any
from .transactions.finder import TableFinder
from .transactions.sends import require_table

T = TypeVar("T")

TIMEOUT_SECONDS = 10


class Part(NamedTuple):
    """The messages of one `send_many` that go to one endpoint."""

    endpoint: str
    send: Send
    #: Where each stands among all the messages.
    places: list[int]


class StandIn(Protocol):
    """What takes the place of every broker while the test kit runs a worker."""

    def queue(self, endpoint: str) -> MemoryTransport: ...

    def post(self, endpoint: str, send: Send) -> list[str | None]: ...

    def table(self, endpoint: str) -> QueueTable: ...


class Owner(Protocol):
    """The worker that a producer was made from."""

    stand_in: StandIn | None

    def serializer_for(self, name: str) -> Serializer: ...


class _Producer:
    def __init__(self, dsn: EndpointsGiven, *, timeout: float = TIMEOUT_SECONDS) -> None:
        require_positive("timeout", timeout)
        self.endpoints = name_endpoints(dsn)
        self._owner: Owner | None = None
        self._serializers: dict[str, Serializer] = {}
        self._in_memory = {
            name: MemoryTransport.from_dsn(parsed, JsonSerializer())
            for name, each in self.endpoints.items()
            if (parsed := parse_dsn(each.dsn, each.options)).scheme == "memory"
        }
        self._timeout = timeout
        self._ask_counters = AskCounters()
        new_connections = partial(Connections, partial(_connect, self.endpoints), timeout)
        self._connections = new_connections()
        self._tables = TableFinder(self.endpoints, new_connections)
        weakref.finalize(self, self._connections.abandon).atexit = False

    @classmethod
    def of(cls, owner: Owner, endpoints: Mapping[str, Endpoint], timeout: float) -> Self:
        producer = cls(endpoints, timeout=timeout)
        producer._owner = owner
        return producer

    def _encode(self, messages: Iterable[Any], to: str | None, options: SendOptions) -> list[Part]:
        """In the caller's thread, so that the messages may change as soon as it goes on."""
        listed, places = list(messages), dict[str, list[int]]()
        for place, message in enumerate(listed):
            places.setdefault(endpoint_for(self.endpoints, type(message), to), []).append(place)
        parts = []
        for name, own in places.items():
            if options.get("unique") is not None and not self.endpoints[name].keeps_state:
                raise no_state("a unique message", f"that of the endpoint {name!r}")
            send = encode_send(self._serializer(name), [listed[n] for n in own], **options)
            parts.append(Part(name, send, own))
        return parts

    def _serializer(self, name: str) -> Serializer:
        # Not before the first send, since a worker's handlers may be added after its producer.
        if name not in self._serializers:
            owner, endpoint = self._owner, final_endpoint(self.endpoints, name)
            self._serializers[name] = (
                endpoint.serializer_of(()) if owner is None else owner.serializer_for(name)
            )
        return self._serializers[name]

    @property
    def _stand_in(self) -> StandIn | None:
        return None if self._owner is None else self._owner.stand_in

    def _post_in_memory(self, part: Part) -> list[str | None] | None:
        """A queue in memory belongs to its worker's run of Trio, and needs no connection."""
        if (stand_in := self._stand_in) is not None:
            return stand_in.post(part.endpoint, part.send)
        queue = self._in_memory.get(part.endpoint)
        return None if queue is None else queue.post(part.send)

    def _publishing(self, part: Part) -> Begin[list[str | None]]:
        return partial(self._connections.begin, part.endpoint, lambda t: t.send_encoded(part.send))

    # Asks

    def _question(
        self, message: object, reply: Any, timeout: float, to: str | None, options: MessageOptions
    ) -> tuple[Ask, Part]:
        [part] = self._encode([message], to, cast(SendOptions, options))
        require_replies(self.endpoints, part.endpoint)
        ask = Ask(part.send, reply, timeout, part.endpoint, self._ask_counters)
        return ask, part._replace(send=ask.question)

    def _look_in_memory(self, ask: Ask, name: str) -> Callable[[], bytes | None] | None:
        """How to see whether the reply has come, if the queue is in memory."""
        queue = stand_in.queue(name) if (stand_in := self._stand_in) else self._in_memory.get(name)
        return None if queue is None else partial(queue.broker.state.look_up, reply_name(ask.id))

    def _awaiting_reply(self, ask: Ask, name: str, began: float) -> Begin[bytes | str | None]:
        """A fork ends the wait with `ForkedError`, and then it is to begin again."""

        async def wait(transport: Transport) -> bytes | str | None:
            return await transport.replies.wait(ask.id, max(ends - time.monotonic(), 0))

        ends = began + ask.timeout
        begin = self._connections.begin
        return partial(begin, name, wait, deadline=ends + self._timeout, gives_way_to_a_fork=True)

    # Sends on the program's own connection

    def _known_table(self, name: str) -> QueueTable | None:
        if (stand_in := self._stand_in) is not None:
            return require_table(stand_in.table(name), self.endpoints, name)
        return self._tables.known(name)

    def _inserting(self, table: QueueTable, part: Part) -> Operation[list[str | None]]:
        return partial(self._tables.insert, part.endpoint, table, part.send)


class Producer(_Producer):
    """Sends from blocking code, such as a Django or Flask view. Making one does not connect.

    It takes what `Worker` takes first. Any number of threads may share one, and it may be made
    before a fork. A send raises `TransportError` if the broker has not confirmed it in `timeout`
    seconds.
    """

    def send(
        self,
        message: object,
        *,
        to: str | None = None,
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> str | None:
        """Return the message's id, once the broker has it. The current trace is carried on.

        With your database `connection`, it is queued if and only if that transaction commits.
        It returns `None`, and queues nothing, if its `unique` value was sent lately.
        """
        [id] = self.send_many([message], to=to, connection=connection, **options)
        return id

    def send_many(
        self,
        messages: Iterable[Any],
        *,
        to: str | None = None,
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> list[str | None]:
        """Like `send`, in few trips. If one message cannot be encoded, none is sent.

        If the broker fails, some may have been sent. `key` and `unique` may be functions.
        """
        parts = self._encode(messages, to, options)
        return _in_order(parts, [self._send(part, connection) for part in parts])

    def ask(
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
        ask, part = self._question(message, reply, timeout, to, options)
        with ask.traced():
            began = time.monotonic()
            self._send(part, None)
            ask.sent()
            while (look := self._look_in_memory(ask, part.endpoint)) is None:
                with suppress(ForkedError):
                    awaiting = self._awaiting_reply(ask, part.endpoint, began)
                    return ask.answer(wait_in_thread(awaiting))
            for pause in takewhile(lambda _: look() is None, pauses_within(timeout)):
                time.sleep(pause)
            return ask.answer(look())

    def _send(self, part: Part, connection: object) -> list[str | None]:
        if connection is None:
            return self._post_in_memory(part) or self._connections.publish(part.endpoint, part.send)
        if is_async(connection):
            raise ConfigurationError("to send on an async connection, use AsyncProducer")
        ask = partial(self._tables.ask_the_server, part.endpoint)
        table = self._known_table(part.endpoint) or wait_in_thread(ask)
        return cast(list[str | None], perform(connection, self._inserting(table, part)))

    def close(self) -> None:
        """Wait for the sends and asks under way, and disconnect. A later send connects again."""
        wait_in_thread(self._connections.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncProducer(_Producer):
    """`Producer` for async code, such as a FastAPI route. It works under asyncio and under Trio.

    It belongs to no loop, so it may be made at import. A send that is cancelled may still arrive.
    """

    async def send(
        self,
        message: object,
        *,
        to: str | None = None,
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> str | None:
        """Return the message's id, once the broker has it. The current trace is carried on.

        With your database `connection`, it is queued if and only if that transaction commits.
        It returns `None`, and queues nothing, if its `unique` value was sent lately.
        """
        [id] = await self.send_many([message], to=to, connection=connection, **options)
        return id

    async def send_many(
        self,
        messages: Iterable[Any],
        *,
        to: str | None = None,
        connection: object = None,
        **options: Unpack[SendOptions],
    ) -> list[str | None]:
        """Like `send`, in few trips. If one message cannot be encoded, none is sent.

        If the broker fails, some may have been sent. `key` and `unique` may be functions.
        """
        parts = self._encode(messages, to, options)
        if trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint()
        return _in_order(parts, [await self._send(part, connection) for part in parts])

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
        ask, part = self._question(message, reply, timeout, to, options)
        with ask.traced():
            began = time.monotonic()
            await self._send(part, None)
            ask.sent()
            while (look := self._look_in_memory(ask, part.endpoint)) is None:
                with suppress(ForkedError):
                    return ask.answer(await _wait(self._awaiting_reply(ask, part.endpoint, began)))
            for pause in takewhile(lambda _: look() is None, pauses_within(timeout)):
                await anyio.sleep(pause)
            return ask.answer(look())

    async def _send(self, part: Part, connection: object) -> list[str | None]:
        if connection is None:
            return self._post_in_memory(part) or await _wait(self._publishing(part))
        ask = partial(self._tables.ask_the_server, part.endpoint)
        known = self._known_table(part.endpoint)
        table: QueueTable = await _wait(ask) if known is None else known
        return await perform_any(connection, self._inserting(table, part))

    async def aclose(self) -> None:
        """Wait for the sends and asks under way, and disconnect. A later send connects again."""
        with trio.CancelScope(shield=True) if trio.lowlevel.in_trio_task() else nullcontext():
            await _wait(self._connections.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def _wait(begin: Begin[T]) -> T:
    if not trio.lowlevel.in_trio_task():
        return await wait_in_asyncio(begin)
    with hold_the_clock():
        return await wait_in_trio(begin)


def _connect(endpoints: Mapping[str, Endpoint], name: str) -> AbstractAsyncContextManager[Any]:
    return open_transport(endpoints[name].dsn, JsonSerializer(), options=endpoints[name].options)


def _in_order(parts: Sequence[Part], ids: Sequence[list[str | None]]) -> list[str | None]:
    if len(ids) == 1:
        return ids[0]
    places = (place for part in parts for place in part.places)
    return [id for _, id in sorted(zip(places, (id for each in ids for id in each), strict=True))]
