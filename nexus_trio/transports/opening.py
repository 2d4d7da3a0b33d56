"""From a DSN to an open transport."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import Any

import trio

from .._util.errors import ConfigurationError
from ..messenger.serializer import Serializer
from ..messenger.transport import Transport
from .dsn import Dsn

# Imported on use: each recycle pays for start-up, and a broker's client may not be installed.
_MODULES = {
    "memory": ".memory.transport",
    "sqlite": ".sqlite.transport",
    "postgresql": ".postgresql.transport",
    "postgres": ".postgresql.transport",
    "kafka": ".kafka.transport",
    "redis": ".redis.transport",
    "rediss": ".redis.transport",
    "valkey": ".redis.transport",
    "valkeys": ".redis.transport",
    "amqp": ".amqp.transport",
    "amqps": ".amqp.transport",
}


def parse_dsn(text: str, options: Mapping[str, Any] | None = None) -> Dsn:
    dsn = Dsn.parse(text, options)
    if dsn.scheme not in _MODULES:
        known = ", ".join(f"{scheme}://" for scheme in _MODULES)
        raise ConfigurationError(f"a DSN cannot start with {dsn.scheme}://; use one of: {known}")
    return dsn


def open_transport(
    dsn: str, serializer: Serializer, *, options: Mapping[str, Any] | None = None
) -> AbstractAsyncContextManager[Transport]:
    """Connect to the queue that `dsn` names, for the length of an `async with` block.

    `options` add to those in the DSN. Raises `ConfigurationError` for a wrong DSN, and
    `TransportError` if the broker cannot be reached. Leaving the block hands back whatever is
    still leased.
    """
    parsed = parse_dsn(dsn, options)
    if not trio.lowlevel.in_trio_run():
        raise ConfigurationError(
            "a transport can only be opened inside Trio. To send from asyncio, use AsyncProducer "
            "or worker.async_producer(); from blocking code, Producer or worker.producer()"
        )
    name = _MODULES[parsed.scheme]
    try:
        module = import_module(name, __package__)
    except ModuleNotFoundError as error:
        extra = name.split(".")[1].replace("postgresql", "postgres")
        raise ConfigurationError(
            f"{parsed.scheme}:// needs the package {error.name}: install nexus-trio[{extra}]"
        ) from None
    opened: AbstractAsyncContextManager[Transport] = module.connect(parsed, serializer)
    return opened
