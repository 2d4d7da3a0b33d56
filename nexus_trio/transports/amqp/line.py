"""One connection with one channel for messages. It is never mended: its owner opens another.

Sending, consuming and reading the failed queue each have their own, since a broker that is short
of memory stops reading from a connection that publishes, and would not see its acks either.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import aiormq
import pamqp.frame
from aiormq.connection import TransportFactory
from pamqp.base import Frame

from ...messenger.errors import TransportError
from .frames import MAIN, PREAMBLE, FrameSplitter, Listener
from .settings import Settings

T = TypeVar("T")

_CLOSE_SECONDS = 0.5


def spawn(work: Awaitable[T]) -> asyncio.Future[T]:
    """Start work whose caller may be cancelled, and so never read its error."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class Line(TransportFactory):
    channel: Any
    _connection: aiormq.Connection

    def __init__(
        self, settings: Settings, listener: Listener, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._settings = settings
        self._on_end = on_end
        self._splitter = FrameSplitter(listener, self.end)
        self._writer: asyncio.StreamWriter | None = None
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._side = asyncio.Lock()

    @property
    def alive(self) -> bool:
        return not self._ended.done()

    @property
    def patience(self) -> float:
        """The time limit for many calls in a row, and for one that only asks for a sign of life."""
        return 3 * self._settings.rpc_timeout

    @property
    def frame_room(self) -> int:
        """The most that one frame can carry."""
        return (self._connection.connection_tune.frame_max or 2**17) - 8

    @property
    def properties_room(self) -> int:
        return self.frame_room - PREAMBLE

    async def open(self, *, confirms: bool = False) -> None:
        opening = spawn(self._open(confirms))
        try:
            await self.ask(opening, self._settings.connect_timeout)
        except BaseException:
            opening.cancel()
            self.end("the connection could not be made")
            raise

    async def _open(self, confirms: bool) -> None:
        s, loop = self._settings, asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._splitter)
        socket, _ = await loop.create_connection(lambda: protocol, s.host, s.port, ssl=s.tls)
        self._writer = asyncio.StreamWriter(socket, protocol, self._splitter, loop)
        auth = "external" if s.external_login else "plain"
        query = urlencode({"heartbeat": s.heartbeat, "name": s.connection_name, "auth": auth})
        login = f"{quote(s.user, safe='')}:{quote(s.password, safe='')}"
        self._connection = aiormq.Connection(
            f"amqp://{login}@rabbitmq/?{query}", transport_factory=self
        )
        self._connection.vhost = s.vhost
        await self._connection.connect()
        self._splitter.logged_in = True
        self.channel = await self._connection.channel(MAIN, publisher_confirms=confirms)

    async def create(self, url: Any, **kwargs: Any) -> tuple[FrameSplitter, asyncio.StreamWriter]:
        """aiormq asks for its socket."""
        assert self._writer is not None
        return self._splitter, self._writer

    async def ask(self, call: Awaitable[T], seconds: float | None = None) -> T:
        """Wait for the broker's answer, within a time limit and with errors as ours.

        Cancellation leaves the call running, or aiormq would close the channel.
        """
        seconds = seconds or self._settings.rpc_timeout
        task = spawn(call)
        either: list[asyncio.Future[Any]] = [task, self._ended]
        heard = None
        # An answer that is queued behind large messages is late for a good reason.
        while heard != self._splitter.content_frames and not task.done() and self.alive:
            heard = self._splitter.content_frames
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() and not self._splitter.logged_in and not self.alive:
            await asyncio.wait([task], timeout=0.1)  # aiormq is about to say why the login failed
        if not task.done() or task.cancelled():
            self.end(f"no answer in {seconds:g} s")
            task.cancel()
            raise self.error(self._ended.result())
        try:
            return task.result()
        except Exception as error:  # on a lost connection, aiormq raises a bare Exception too
            reason = " ".join(map(str, error.args))
            if not reason and not self.alive:
                reason = self._ended.result()
            raise self.error(reason or repr(error)) from None

    @asynccontextmanager
    async def side_channel(self) -> AsyncIterator[Any]:
        """A channel for questions, since the broker says no by closing the channel."""
        async with self._side:
            channel = await self._connection.channel(publisher_confirms=False)
            try:
                yield channel
            finally:
                await channel.close()

    def send(self, methods: Iterable[Frame]) -> None:
        self.write(b"".join(pamqp.frame.marshal(method, MAIN) for method in methods))

    def write(self, frames: bytes) -> None:
        if not self.alive or self._writer is None:
            raise self.error(self._ended.result())
        self._writer.write(frames)

    def error(self, reason: str) -> TransportError:
        return TransportError(f"RabbitMQ at {self._settings.host}:{self._settings.port}: {reason}")

    def end(self, reason: str) -> None:
        """Drop the connection, upon which the broker takes back all that is unacked."""
        if self._writer is not None:
            self._writer.transport.abort()
        if self.alive:
            self._ended.set_result(reason)
            self._on_end()

    async def close(self) -> None:
        try:
            if self.alive:
                # Once the channel is closed, what it held is back in its queue.
                with suppress(TransportError):
                    await self.ask(self.channel.close(), _CLOSE_SECONDS)
                    await self.ask(self._connection.close(), _CLOSE_SECONDS)
        finally:
            self.end("the connection is closed")
