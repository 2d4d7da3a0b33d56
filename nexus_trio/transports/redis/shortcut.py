"""A lone send from blocking code, on a socket in the caller's own thread.

The usual way goes through the Trio and asyncio threads, which takes several times as long as Redis
does. The short cut is only for a primary without replicas. All other sends go the usual way.
"""

# redis-py's blocking connection has no annotations.
# mypy: allow-untyped-calls

import enum
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import redis
import trio
from redis.exceptions import NoScriptError, RedisError, ResponseError

from .connection import Command, Connection, keep_alive, read_info
from .link import says_demoted
from .session import Session, send_arguments
from .settings import Settings

#: What a socket takes without waiting for the server.
MAX_BYTES = 2**16
_REST_SECONDS = 1
_HAS_REPLICAS = re.compile(rb"(?:connected_slaves|repl_backlog_active):[1-9]")


class Outcome(enum.Enum):
    SENT = enum.auto()
    #: The server has written nothing, so the usual way may try.
    UNSENT = enum.auto()
    #: It is written, but a replica or another primary has turned up.
    UNCONFIRMED = enum.auto()


class Shortcut:
    """One thread at a time may use it, apart from the wait for an abandoned send, which is Trio's.

    It does not look for the primary or check permissions. It relies on a guide, which is an asyncio
    connection that has done both. Its socket leads to the same server process as the guide's, and
    is used only while the guide is open.
    """

    def __init__(self, settings: Settings, session: Session) -> None:
        self._settings = settings
        self._session = session
        self._link = session.sending_links[0]  # for what all links have in common
        self._connection: _BlockingConnection | None = None
        self._rests_until = 0.0
        #: The connection of a send that was given up on, and until when its answer may come.
        self._abandoned: tuple[_BlockingConnection, float] | None = None
        self._waiting = trio.Lock()

    def open(self, deadline: float) -> Connection | None:
        """The guide, if a send can go this way now. This writes nothing, and raises nothing."""
        if self._settings.service or self._session.replication.is_needed or self._abandoned:
            return None
        if self._connection is None:
            self._connect(deadline)
        elif not self._connection.is_usable():
            self._disconnect()  # the guide may be stale too, and the usual way finds that out
        return self._connection.guide if self._connection else None

    def send(self, messages: Sequence[bytes], delay: int, deadline: float) -> Outcome:
        """After `open`. It raises `TimeoutError` if the server is silent."""
        connection, link = self._connection, self._link
        assert connection is not None
        commands = [link.script_call("send", *send_arguments([(delay, messages)]))]
        if self._session.permissions.may_wait:
            commands.append(("INFO", "replication"))
        answered_by = time.monotonic() + self._settings.read_timeout
        try:
            answer, *info = connection.exchange(commands, min(deadline, answered_by))
        except BaseException as error:
            # It is not used again, or a late reply would be taken for the next.
            self._connection, self._abandoned = None, (connection, answered_by)
            if isinstance(error, redis.TimeoutError | TimeoutError):
                raise TimeoutError from None
            if isinstance(error, RedisError | OSError):
                raise link.primary.error(str(error)) from None
            raise
        if answer == 0 or isinstance(answer, NoScriptError) or says_demoted(answer):
            return Outcome.UNSENT
        link.checked([answer, *info])
        if connection.guide.is_closing() or any(map(_HAS_REPLICAS.search, info)):
            return Outcome.UNCONFIRMED
        return Outcome.SENT

    @property
    def has_abandoned(self) -> bool:
        """A send that timed out or was interrupted may be on its way. None may overtake it."""
        return self._abandoned is not None

    async def wait_for_abandoned(self) -> None:
        async with self._waiting:
            if self._abandoned is not None:
                connection, answered_by = self._abandoned
                with trio.move_on_after(_until(answered_by)):
                    await connection.wait_until_read()
                self._drop_abandoned()

    def close(self) -> None:
        self._disconnect()
        self._drop_abandoned()

    def _drop_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, None
        if abandoned is not None:
            abandoned[0].disconnect()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def _connect(self, deadline: float) -> None:
        guides = (link.connection for link in self._session.sending_links)
        guide = next((each for each in guides if each and not each.is_closing()), None)
        if guide is None or "run_id" not in guide.server or not self._session.permissions.may_send:
            return
        if (now := time.monotonic()) < self._rests_until:
            return
        # For each of five steps, so that half the time is left for the usual way.
        seconds = min(deadline - now, self._settings.connect_timeout) / 10
        connection = _BlockingConnection(self._settings, guide, seconds)
        try:
            connection.connect()
            [info] = connection.exchange([("INFO", "server")], time.monotonic() + seconds)
            if isinstance(info, bytes) and read_info(info).get("run_id") == guide.server["run_id"]:
                self._connection = connection
        except (RedisError, OSError):
            pass  # the usual way reports what is wrong
        finally:
            if self._connection is None:
                connection.disconnect()
                self._rests_until = time.monotonic() + _REST_SECONDS


class _BlockingConnection(redis.Connection):
    def __init__(self, settings: Settings, guide: Connection, timeout: float) -> None:
        super().__init__(
            *guide.address, db=settings.database, username=settings.username,
            password=settings.password, socket_timeout=timeout, protocol=2, driver_info=None,
        )  # fmt: skip
        self.guide = guide
        self._settings = settings

    def is_usable(self) -> bool:
        try:
            return not self.guide.is_closing() and not self.can_read()
        except RedisError:
            return False

    def exchange(self, commands: Sequence[Command], deadline: float) -> list[Any]:
        """As `Connection.exchange`."""
        raw, replies = cast(socket.socket, self._sock), []
        raw.settimeout(_until(deadline))
        raw.sendall(b"".join(piece for each in commands for piece in self.pack_command(*each)))
        for _ in commands:
            raw.settimeout(_until(deadline))
            try:
                replies.append(self.read_response(disconnect_on_error=False))
            except ResponseError as refusal:
                replies.append(refusal)
        return replies

    async def wait_until_read(self) -> None:
        """The server answers a whole command, and hangs up after a part of one, or after none."""
        raw = cast(socket.socket, self._sock)
        with suppress(OSError):  # it has hung up already
            raw.shutdown(socket.SHUT_WR)
            await trio.lowlevel.wait_readable(raw)

    def _connect(self) -> socket.socket:
        """To the guide's own peer, since nothing limits the time that looking up a name takes."""
        (family, peer), tls = self.guide.peer, self._settings.tls
        raw = socket.socket(family)
        try:
            raw.settimeout(self.socket_timeout)
            raw.connect(peer)
            if self.port:
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(raw, self.socket_keepalive_options)
            name = self._settings.tls_name or self.host
            return tls.wrap_socket(raw, server_hostname=name) if tls else raw
        except BaseException:
            raw.close()
            raise


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)
