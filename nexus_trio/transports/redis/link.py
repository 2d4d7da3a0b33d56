"""One connection to Redis: every call is bounded, and a later one reconnects."""

import asyncio
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from redis.asyncio import Connection, UnixDomainSocketConnection
from redis.exceptions import NoScriptError, RedisError

from ...messenger.errors import TransportError
from .settings import Settings

Argument = str | bytes | int

# The scripts take these by position: see common.lua and index.lua.
_GROUP_KEYS = ("requeued", "records", "lines", "ready", "deferred", "held", "index", "overdue")


class Link:
    """It repeats no command, since one that got no answer may have run."""

    def __init__(self, settings: Settings, consumer: str) -> None:
        self._settings = settings
        self._connection = _connection(settings)
        self._turn = asyncio.Lock()
        self.stream = stream = settings.stream
        self.failed = f"{stream}__failed"
        group_keys = [f"{stream}__{part}__{settings.group}" for part in _GROUP_KEYS]
        self.requeued = group_keys[0]
        options = {
            "group": settings.group,
            "names_group": settings.names_group,
            "consumer": consumer,
            "foreign_lease": str(milliseconds(settings.foreign_lease)),
            "max_entries": str(settings.max_entries),
            "auto_setup": settings.auto_setup,
            "delete_after_ack": settings.delete_after_ack,
            "delete_after_reject": settings.delete_after_reject,
        }
        keys = (stream, f"{stream}__queue", self.failed, *group_keys)
        self._common: tuple[Argument, ...] = (len(keys), *keys, json.dumps(options))

    async def run(self, script: str, *args: Argument) -> Any:
        """Run one of the scripts in `lua/`."""
        source, digest = _script(script)
        try:
            return await self.call("EVALSHA", digest, *self._common, *args)
        except NoScriptError:
            return await self.call("EVAL", source, *self._common, *args)

    async def call(self, *command: Argument, blocks: float = 0) -> Any:
        settings, connection = self._settings, self._connection
        limit = settings.read_timeout + blocks
        try:
            async with self._turn:
                async with asyncio.timeout(settings.connect_timeout):
                    await self._connect()
                # When cancelled, redis-py closes the socket, so no answer goes to the wrong call.
                async with asyncio.timeout(limit):
                    await connection.send_command(*command)
                    return await connection.read_response()
        except NoScriptError:
            raise
        except (RedisError, OSError) as error:
            cause = str(error) or "no answer in time"
            if settings.password:  # a server may quote the command that it refuses
                cause = cause.replace(settings.password, "***")
            raise TransportError(f"Redis at {settings.address}: {cause}") from None

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _connect(self) -> None:
        try:  # a connection that the server closed while it was idle need not cost a call
            if self._connection.is_connected and not await self._connection.can_read():
                return
        except RedisError:
            pass
        await self.close()
        await self._connection.connect()


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e12) * 1000)  # as much as Lua's numbers hold exactly


class _TlsConnection(Connection):
    """redis-py's own takes neither a context nor the name to expect."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._tls = {"ssl": settings.tls, "server_hostname": settings.tls_name or settings.host}

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), **self._tls}

    async def disconnect(self, *args: Any, **named: Any) -> None:
        # A polite end of TLS waits for the server, and the socket would outlive the loop.
        if self._writer is not None:
            self._writer.transport.abort()
        await super().disconnect(*args, **named)


def _connection(settings: Settings) -> Any:
    arguments: dict[str, Any] = {
        "db": settings.database,
        "username": settings.username,
        "password": settings.password,
        "protocol": 2,
        "socket_timeout": None,
        "socket_connect_timeout": None,
        "socket_read_size": 2**20,
    }
    if settings.socket_path:
        return UnixDomainSocketConnection(path=settings.socket_path, **arguments)
    arguments.update(host=settings.host, port=settings.port)
    return _TlsConnection(settings, **arguments) if settings.tls else Connection(**arguments)


@functools.cache
def _script(name: str) -> tuple[bytes, str]:
    """Redis's scripts cannot import, so the first line of each names the parts to send with it."""
    folder = files(__package__) / "lua"
    script = (folder / f"{name}.lua").read_bytes()
    parts = script.splitlines()[0].decode().removeprefix("-- uses:").split()
    source = b"".join((folder / "lib" / f"{part}.lua").read_bytes() for part in parts) + script
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
