"""A socket to Redis, whose calls time out when it falls silent, and not when it is only slow."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from typing import Any

import redis.asyncio
from redis.exceptions import ResponseError

from .settings import Address, Settings

Argument = str | bytes | int
Command = Sequence[Argument]

#: Nothing shows how far a command has got on its way, so each this many bytes get a timeout.
UPLOAD_BYTES = 2**20
_READ_BYTES = 2**20


class Connection(redis.asyncio.Connection):
    """redis-py's own takes no TLS context, and times a reply from end to end."""

    def __init__(self, settings: Settings, address: Address, **arguments: Any) -> None:
        super().__init__(
            host=address.host, port=address.port, driver_info=None,
            socket_read_size=_READ_BYTES, **arguments,
        )  # fmt: skip
        self.address = address
        #: What the server said of itself when the connection was made, in the fields of `INFO`.
        self.server: dict[str, str] = {}
        self.bytes_received = 0
        #: When the last of those came, by the loop's clock.
        self.last_heard = asyncio.get_running_loop().time()
        #: The socket's family, and the address that the name led to.
        self.peer: tuple[int, Any] = (socket.AF_UNSPEC, None)
        self._settings = settings
        self._timeout: asyncio.Timeout | None = None
        self._patience = 0.0

    async def exchange(self, commands: Sequence[Command], blocks: float = 0) -> list[Any]:
        """The replies, in one round trip. A refusal is among them, as a `ResponseError`.

        If this fails or is cancelled, redis-py closes the socket, so no reply goes astray.
        """
        pieces = [piece for command in commands for piece in self.pack_command(*command)]
        limit = self._settings.read_timeout
        self._patience = limit + blocks
        upload = max(1, sum(map(len, pieces)) / UPLOAD_BYTES)
        try:
            async with asyncio.timeout(limit * upload + blocks) as self._timeout:
                await self.send_packed_command(pieces, check_health=False)
                return [await self._reply() for _ in commands]
        finally:
            self._timeout = None

    async def is_usable(self) -> bool:
        """False if the server closed it while it was idle, which need not cost a call."""
        try:
            return self.is_connected and not self.is_closing() and not await self.can_read()
        except redis.RedisError:
            return False

    def abort(self) -> None:
        """A call that is under way fails."""
        if self._writer is not None:
            self._writer.transport.abort()

    async def disconnect(self, *args: Any, **named: Any) -> None:
        self.abort()  # a polite end of TLS waits for the server, and would outlive the loop
        await super().disconnect(nowait=True)

    def is_closing(self) -> bool:
        """Any thread may ask."""
        return (writer := self._writer) is None or writer.is_closing()

    async def _reply(self) -> Any:
        try:
            return await self.read_response()
        except ResponseError as refusal:
            return refusal

    def _on_data(self, size: int) -> None:
        self.bytes_received += size
        self.last_heard = asyncio.get_running_loop().time()
        if self._timeout is not None and not self._timeout.expired():
            self._timeout.reschedule(self.last_heard + self._patience)

    def _host_error(self) -> str:
        return str(self.address)

    async def _connect(self) -> None:
        loop, reader = asyncio.get_running_loop(), _Reader(self._on_data)
        protocol = asyncio.StreamReaderProtocol(reader)
        (host, port), tls = self.address, self._settings.tls
        async with asyncio.timeout(self.socket_connect_timeout):
            if not port:
                transport, _ = await loop.create_unix_connection(lambda: protocol, host)
            else:
                name = self._settings.tls_name or host if tls else None
                transport, _ = await loop.create_connection(
                    lambda: protocol, host, port, ssl=tls, server_hostname=name
                )
        self._reader, self._writer = reader, asyncio.StreamWriter(transport, protocol, reader, loop)
        if raw := transport.get_extra_info("socket"):
            self.peer = raw.family, transport.get_extra_info("peername") if port else host
            if port:
                keep_alive(raw, self.socket_keepalive_options)


class _Reader(asyncio.StreamReader):
    def __init__(self, on_data: Callable[[int], None]) -> None:
        super().__init__(_READ_BYTES)
        self._on_data = on_data

    def feed_data(self, data: Any) -> None:
        self._on_data(len(data))
        super().feed_data(data)


def keep_alive(raw: socket.socket, options: Any) -> None:
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in options.items():
        raw.setsockopt(socket.IPPROTO_TCP, option, value)


def is_unknown(reply: object) -> bool:
    """Whether the server has no such command."""
    return isinstance(reply, ResponseError) and "unknown command" in str(reply)


def is_forbidden(reply: object) -> bool:
    """Whether the user may not run the command, with any key."""
    return isinstance(reply, ResponseError) and "to run the" in str(reply)


def read_info(reply: bytes) -> dict[str, str]:
    """The reply to `INFO`, by field."""
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
