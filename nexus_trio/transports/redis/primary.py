"""Finding the server that takes writes, and leaving one that does so no longer."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from redis.exceptions import RedisError

from ...messenger.errors import TransportError
from .connection import Command, Connection, is_forbidden, is_unknown, read_info
from .sentinels import Sentinels
from .settings import NO_CLUSTER, Address, Settings

_FOLLOW_SECONDS = 2


class Primary:
    """Each connection looks for it anew: behind the DSN's address, or by asking the sentinels.

    When one finds another server, those that lead to the old one are dropped.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sentinels = Sentinels(settings, settings.service) if settings.service else None
        self._connections: WeakSet[Connection] = WeakSet()
        self._following: asyncio.Task[None] | None = None

    async def dial(self) -> Connection:
        settings, sentinels = self._settings, self._sentinels
        with self._explaining():
            if sentinels is None:
                return await self._dial(settings.addresses[0])
            address = await sentinels.find_primary()
            if self._following is None:
                self._following = asyncio.create_task(self._follow(sentinels))
            try:
                return await self._dial(address)
            except (RedisError, OSError):
                sentinels.doubt()
                raise

    async def require_current(self, connection: Connection) -> None:
        """Raise if a new connection leads to another server."""
        fresh = await self.dial()
        await fresh.disconnect()
        self.require_same(fresh, connection)

    def require_same(self, one: Connection, other: Connection) -> None:
        if not _is_same(one, other):
            raise self.error("another server has become the primary")

    @property
    def watched_replicas(self) -> int:
        """How many the sentinels know of, if there are sentinels."""
        return self._sentinels.replica_count if self._sentinels else 0

    async def successors(self, connection: Connection) -> set[Address]:
        """The replicas that the sentinels would choose from, if that server failed now."""
        with self._explaining():
            sentinels = self._sentinels
            return await sentinels.successors(connection.address) if sentinels else set()

    async def exchange(
        self, connection: Connection, commands: Sequence[Command], blocks: float
    ) -> list[Any]:
        with self._explaining():
            try:
                return await connection.exchange(commands, blocks)
            except TimeoutError:
                self.note_silence(connection, self._settings.read_timeout)
                raise

    def note_silence(self, connection: Connection, seconds: float) -> None:
        """When a server falls silent, each of our connections need not find that out for itself."""
        since = asyncio.get_running_loop().time() - seconds / 2
        for each in self._connections:
            if each.last_heard < since and _is_same(each, connection):
                each.abort()

    async def close(self) -> None:
        if self._following is not None:
            self._following.cancel()
        if self._sentinels is not None:
            await self._sentinels.close()

    def error(self, cause: str) -> TransportError:
        for secret in self._settings.passwords:  # a server may quote the command that it refuses
            cause = cause.replace(secret, "***")
        return TransportError(f"Redis at {self._settings.address}: {cause}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns the client's errors into ours."""
        try:
            yield
        except (RedisError, OSError) as error:
            raise self.error(str(error) or "no answer in time") from None

    async def _dial(self, address: Address) -> Connection:
        settings = self._settings
        connection = Connection(
            settings, address, db=settings.database, username=settings.username,
            password=settings.password, socket_timeout=None, socket_connect_timeout=None,
            protocol=2,
        )  # fmt: skip
        self._connections.add(connection)
        try:
            async with asyncio.timeout(settings.connect_timeout):
                await connection.connect_check_health()
                connection.server = await _describe(connection)
            _require_primary(connection.server)
        except BaseException:
            await connection.disconnect()
            raise
        for each in self._connections:  # an old primary may go on taking writes, which are lost
            if each.server and not _is_same(each, connection):
                each.abort()
        return connection

    async def _follow(self, sentinels: Sentinels) -> None:
        """A primary that the sentinels have replaced may be the last to hear of it."""
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            with suppress(RedisError, OSError):  # the primary can do without them
                address = await sentinels.find_primary()
                for each in self._connections:
                    if each.address != address:
                        each.abort()


async def _describe(connection: Connection) -> dict[str, str]:
    """`HELLO` says less than `INFO`, but every user may run it."""
    [reply] = await connection.exchange([["INFO"]])
    if is_forbidden(reply) or is_unknown(reply):
        [reply] = await connection.exchange([["HELLO"]])
    if isinstance(reply, RedisError):
        raise reply
    if isinstance(reply, bytes):
        return read_info(reply)
    hello = dict(zip(reply[::2], reply[1::2], strict=True))
    mode, role = hello.get(b"mode", b""), hello.get(b"role", b"master")
    return {"redis_mode": mode.decode(), "role": role.decode()}


def _is_same(one: Connection, other: Connection) -> bool:
    """Whether they lead to one run of one server, as far as it tells."""
    return one.server.get("run_id") == other.server.get("run_id")


def _require_primary(server: dict[str, str]) -> None:
    mode = server.get("redis_mode") or server.get("server_mode")
    if mode == "cluster":
        raise RedisError(f"it runs in cluster mode. {NO_CLUSTER}")
    if mode == "sentinel":
        raise RedisError("it is a sentinel, so name the primary that it watches: ?sentinel=NAME")
    if server.get("role", "master") != "master":
        raise RedisError("it is a read-only replica, and not the primary")
