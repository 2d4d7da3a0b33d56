"""Symfony's exchanges, queues and bindings, with the same arguments, and questions about them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pamqp.commands import Queue

from ..._util.errors import ConfigurationError
from .connection import Connection, RefusedError
from .methods import (
    BindExchange,
    BindQueue,
    Consume,
    DeclareExchange,
    DeclareQueue,
    DeleteExchange,
)
from .options import AUTO_DELETE, DURABLE, INTERNAL, NO_STREAMS, PASSIVE
from .settings import Settings

#: What is left of 255 bytes by the longest refusal that we ask for.
_MAX_NON_ASCII_BYTES = 120


def shortened(name: str, most: int) -> str:
    """For a name that is made from others."""
    if len(encoded := name.encode()) <= most:
        return name
    digest = hashlib.sha256(encoded).hexdigest()[:16]
    return f"{encoded[: most - len(digest) - 1].decode(errors='ignore')}.{digest}"


def check_names(settings: Settings) -> None:
    """The broker cuts a refusal at 255 characters, and crashes if those are over 255 bytes."""
    for queue in settings.consumed:
        names = queue + settings.vhost
        if not names.isascii() and len(names.encode()) > _MAX_NON_ASCII_BYTES:
            raise ConfigurationError(
                f"RabbitMQ cannot answer a worker's questions about {queue!r}: unless both are "
                f"ASCII, the names of a queue and its vhost may have {_MAX_NON_ASCII_BYTES} bytes "
                "together"
            )


async def set_up(connection: Connection, settings: Settings) -> None:
    exchange, name = settings.exchange, settings.exchange["name"]
    if name:  # the default exchange can be neither declared nor bound
        flags = exchange.get("flags", DURABLE)
        await connection.request(DeclareExchange(
            0, name, exchange.get("type", "fanout"), **_lifetime(flags),
            auto_delete=bool(flags & AUTO_DELETE), internal=bool(flags & INTERNAL),
            arguments=exchange.get("arguments"),
        ))  # fmt: skip
    for source, options in exchange.get("bindings", {}).items():
        for key, arguments in _bindings(options):
            await connection.request(BindExchange(0, name, source, key, arguments=arguments))
    for queue, options in settings.queues.items():
        lifetime = _lifetime(options.get("flags", DURABLE))
        await connection.request(
            DeclareQueue(0, queue, **lifetime, arguments=options.get("arguments"))
        )
        for key, arguments in _bindings(options) if name else ():
            await connection.request(BindQueue(0, queue, name, key, arguments=arguments))


def _lifetime(flags: int) -> dict[str, Any]:
    return {"durable": bool(flags & DURABLE), "passive": bool(flags & PASSIVE)}


def _bindings(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for each in (listed := options.get("bindings", ())):
        yield each.get("key", ""), each.get("arguments")
    for key in options.get("binding_keys", [] if listed else [""]):
        yield key, options.get("binding_arguments")


async def find_queue(connection: Connection, queue: str) -> Queue.DeclareOk | None:
    """The queue's counts, or `None` if it is missing. One on a node that is down is an error."""
    try:
        found: Queue.DeclareOk = await connection.request(DeclareQueue(0, queue, passive=True))
    except RefusedError as error:
        if error.says("NOT_FOUND - no queue"):
            return None
        raise
    return found


@contextmanager
def skip_if_down() -> Iterator[None]:
    """For work that can do without a classic queue whose node is down."""
    try:
        yield
    except RefusedError as error:
        if not error.says("NOT_FOUND"):
            raise


async def count(connection: Connection, queue: str) -> int | None:
    """How many messages are ready."""
    found = await find_queue(connection, queue)
    return None if found is None else found.message_count


async def count_all(connection: Connection, queues: Iterable[str]) -> int:
    return sum([await count(connection, queue) or 0 for queue in queues])


async def is_quorum(connection: Connection, queue: str) -> bool:
    """AMQP has no question for a queue's type, but the broker names it in a refusal.

    Only a stream takes this argument, and a stream wants a prefetch, so no queue lets this consumer
    start. The broker checks the permission to read first.
    """
    try:
        await connection.request(Consume(0, queue, arguments={"x-stream-offset": "next"}))
    except RefusedError as error:
        if error.says("PRECONDITION_FAILED - consumer prefetch"):
            raise ConfigurationError(f"{queue!r} is a stream, and {NO_STREAMS}") from None
        if not error.says("PRECONDITION_FAILED - invalid arg"):
            raise
        # After a long name the type is cut off. What is safe for a quorum queue is safe for any.
        return not error.reason.endswith("rabbit_classic_queue")
    await connection.close()
    raise ConfigurationError("this broker does not answer as RabbitMQ 3.10 and later do")


async def takes_timeout(connection: Connection, queue: str) -> bool:
    """Whether its consumers may set their own timeout, as a quorum queue's may from 4.3 on.

    This consumer cannot start either. The refusal names the first argument that is not allowed.
    """
    arguments: dict[str, Any] = {"x-consumer-timeout": 1, "x-stream-offset": "next"}
    try:
        if connection.version >= (4, 3):
            await connection.request(Consume(0, queue, arguments=arguments))
    except RefusedError as error:
        return error.says("PRECONDITION_FAILED - invalid arg 'x-stream-offset'")
    return False


async def lock(connection: Connection, name: str) -> bool:
    """Whether we got it. It is an empty exclusive queue, so it ends with the connection."""
    arguments: dict[str, Any] = {"x-queue-type": "classic"}
    try:
        await connection.request(DeclareQueue(0, name, exclusive=True, arguments=arguments))
    except RefusedError as error:
        if error.says("RESOURCE_LOCKED"):
            return False
        raise
    return True


class Flag:
    """One bit that all workers share, and can set during an alarm: whether an exchange exists."""

    def __init__(self, name: str) -> None:
        self._name = shortened(name, 127)

    async def is_set(self, connection: Connection) -> bool:
        try:
            await connection.request(DeclareExchange(0, self._name, passive=True))
        except RefusedError as error:
            if error.says("NOT_FOUND"):
                return False
            raise
        return True

    async def set(self, connection: Connection) -> None:
        await connection.request(DeclareExchange(0, self._name, durable=True, internal=True))

    async def clear(self, connection: Connection) -> None:
        await connection.request(DeleteExchange(0, self._name))
