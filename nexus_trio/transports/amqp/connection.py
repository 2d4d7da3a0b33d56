"""One connection with one channel for messages. It is never mended: its owner opens another.

Sending, copying, consuming and asking each have their own. A broker that is short of memory stops
reading from a connection that publishes, and would not see its acks or its queries either.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import aiormq
import pamqp.frame
from aiormq.connection import TransportFactory
from pamqp.base import Frame

from ...messenger.errors import TransportError
from .frames import MAIN, PREAMBLE, FrameSplitter, Listener
from .methods import describe
from .settings import Settings

T = TypeVar("T")

_CLOSE_SECONDS = 1
#: The broker says something in every heartbeat interval. This much more is allowed for delays.
_SILENCE_SECONDS = 4


class RefusedError(TransportError):
    """The broker has said no. `reason` is in its own words, which begin with a code."""

    reason = ""

    def says(self, *codes: str) -> bool:
        return self.reason.startswith(codes)


class AlarmError(TransportError):
    """The broker is short of memory or of disk space, and takes no messages until that is over."""


def spawn(work: Awaitable[T]) -> asyncio.Future[T]:
    """Start work whose caller may be cancelled, and so never read its error."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def shielded(work: Awaitable[T]) -> Awaitable[T]:
    """Wait for work that must not be left half done. A cancellation ends only the wait."""
    return asyncio.shield(spawn(work))


class Connection(TransportFactory):
    channel: Any
    _client: aiormq.Connection

    def __init__(
        self, settings: Settings, listener: Listener, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._settings = settings
        self._on_end = on_end
        self._splitter = FrameSplitter(listener, self.end, self._on_alarm)
        self._writer: asyncio.StreamWriter | None = None
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._closing = False
        self._opened_at = time.monotonic()
        self._side: Any = None
        self._asking = asyncio.Lock()
        #: Why the broker has stopped reading from this connection, while it has.
        self.alarm: str | None = None
        self._changed = asyncio.Event()  # of an alarm, or of the end

    @property
    def alive(self) -> bool:
        return not self._ended.done()

    @property
    def age(self) -> float:
        return time.monotonic() - self._opened_at

    @property
    def end_reason(self) -> str:
        return "" if self.alive else self._ended.result()

    @property
    def lost(self) -> bool:
        """It has ended with no word from either side, so the broker's node may have died."""
        silences = "the connection was lost", "no heartbeat", "no answer"
        return not self._closing and self.end_reason.startswith(silences)

    @property
    def went_silent(self) -> bool:
        return self.end_reason.startswith("no heartbeat")

    @property
    def went_unanswered(self) -> bool:
        return self.end_reason.startswith("no answer")

    @property
    def liveness_timeout(self) -> float:
        """The time limit for a call that only asks for a sign of life."""
        return 3 * self._settings.rpc_timeout

    @property
    def frame_room(self) -> int:
        """The most that one frame can carry."""
        return (self._client.connection_tune.frame_max or 2**17) - 8

    @property
    def spare_channels(self) -> int:
        """How many it can open beside the first."""
        return max((self._client.connection_tune.channel_max or 2**16 - 1) - 1, 1)

    @property
    def version(self) -> tuple[int, ...]:
        """The broker's major and minor version."""
        text = str(self._client.server_properties.get("version"))
        return tuple(map(int, re.findall(r"\d+", text)[:2]))

    @property
    def properties_room(self) -> int:
        return self.frame_room - PREAMBLE

    async def open(self, *, confirms: bool = False) -> None:
        opening = spawn(self._open(confirms))
        try:
            await self.wait_for_answer(opening, self._settings.connect_timeout)
        except BaseException:
            opening.cancel()
            self.end("the connection could not be made")
            raise
        self._opened_at = time.monotonic()
        self._watching = spawn(self._watch())

    async def _open(self, confirms: bool) -> None:
        s, loop = self._settings, asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._splitter)
        socket, _ = await loop.create_connection(lambda: protocol, s.host, s.port, ssl=s.tls)
        self._writer = asyncio.StreamWriter(socket, protocol, self._splitter, loop)
        auth = "external" if s.external_login else "plain"
        query = urlencode({"heartbeat": s.heartbeat, "name": s.connection_name, "auth": auth})
        login = f"{quote(s.user, safe='')}:{quote(s.password, safe='')}"
        self._client = aiormq.Connection(
            f"amqp://{login}@rabbitmq/?{query}", transport_factory=self
        )
        self._client.vhost = s.vhost
        await self._client.connect()
        self._splitter.logged_in = True
        self.channel = await self._client.channel(MAIN, publisher_confirms=confirms)

    async def create(self, url: Any, **kwargs: Any) -> tuple[FrameSplitter, asyncio.StreamWriter]:
        """aiormq asks for its socket."""
        assert self._writer is not None
        return self._splitter, self._writer

    async def _watch(self) -> None:
        """It counts its own turns, so that a freeze of this process is not taken for silence."""
        limit, silent = self._settings.heartbeat + _SILENCE_SECONDS, 0
        while self.alive and silent < limit:
            self._splitter.heard = False
            await asyncio.wait([self._ended], timeout=1)
            silent = 0 if self._splitter.heard else silent + 1
        self.end(f"no heartbeat in {limit} s")

    async def wait_for_answer(
        self, call: Awaitable[T], seconds: float | None = None, *, to: Frame | None = None
    ) -> T:
        """Wait for the broker's answer, within a time limit and with errors as ours.

        An alarm is waited out. Cancellation leaves the call running, or aiormq would close the
        channel.
        """
        seconds = seconds or self._settings.rpc_timeout
        task = spawn(call)
        await self._wait_for(task, seconds)
        if not task.done() or task.cancelled():
            self.end(f"no answer in {seconds:g} s{'' if to is None else f' to {describe(to)}'}")
            task.cancel()
            raise self.error(self.end_reason)
        try:
            return task.result()
        except Exception as error:  # on a lost connection, aiormq raises a bare Exception too
            reason = self.end_reason or " ".join(map(str, error.args)) or repr(error)
            if not isinstance(error, aiormq.AMQPChannelError):
                raise self.error(reason) from None
            refusal = RefusedError(*self.error(reason).args)
            refusal.reason = reason
            raise refusal from None

    async def _wait_for(self, answer: asyncio.Future[Any], seconds: float) -> None:
        """An answer that is queued behind large messages is late for a good reason."""
        progress = None
        while not answer.done() and self.alive:
            if progress == self._splitter.progress and not self.alarm:
                return
            progress = self._splitter.progress
            await self.wait_once(answer, seconds)

    async def wait_once(self, answer: asyncio.Future[Any], seconds: float | None = None) -> None:
        """Until it is there, the connection ends or the time limit is over."""
        either, seconds = [answer, self._ended], seconds or self._settings.rpc_timeout
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def call(self, method: Frame, seconds: float | None = None) -> Any:
        """On the channel that carries messages, where a refusal ends the connection."""
        return await self.wait_for_answer(self.channel.rpc(method), seconds, to=method)

    async def request(self, method: Frame) -> Any:
        """On a channel of its own, since the broker says no by closing the channel."""

        async def request() -> Any:
            async with self._asking:
                side: Any = self._side
                self._side = None  # until it is known to be still open
                if side is None:
                    side = await self._client.channel(publisher_confirms=False)
                answer = await side.rpc(method)
                self._side = side
                return answer

        return await self.wait_for_answer(request(), to=method)

    async def try_out(self, *methods: Frame) -> None:
        """On a new channel, so that they hold up no other call. Closing it undoes them."""

        async def try_out() -> None:
            channel: Any = await self._client.channel(publisher_confirms=False)
            for method in methods:
                await channel.rpc(method)
            await channel.close()

        await self.wait_for_answer(try_out(), to=methods[-1])

    def _on_alarm(self, reason: str | None) -> None:
        self.alarm = reason
        self._splitter.progress += 1
        self._changed.set()

    async def wait_alarm(self, *, raised: bool) -> None:
        """Until there is one, or until there is none. The connection's end also ends the wait."""
        while self.alive and bool(self.alarm) != raised:
            self._changed.clear()
            await self._changed.wait()

    def check_alarm(self) -> None:
        if self.alarm and self.alive:
            raise AlarmError(*self.error(f"it takes no messages while it is {self.alarm}").args)

    def send(self, methods: Iterable[Frame]) -> None:
        self.write(b"".join(pamqp.frame.marshal(method, MAIN) for method in methods))

    def write(self, frames: bytes) -> None:
        if not self.alive or self._writer is None:
            raise self.error(self.end_reason)
        self._writer.write(frames)

    def error(self, reason: str) -> TransportError:
        return TransportError(f"RabbitMQ at {self._settings.host}:{self._settings.port}: {reason}")

    def end(self, reason: str) -> None:
        """Drop the connection, upon which the broker takes back all that is unacked."""
        if self._writer is not None:
            self._writer.transport.abort()
        if self.alive:
            self._ended.set_result(reason)
            self._changed.set()
            self._on_end()

    async def close(self) -> None:
        self._closing = True
        try:
            if self.alive and self._writer is not None and not self.alarm:
                # Once the channel is closed, what it held is back in its queue.
                with suppress(TransportError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await self.wait_for_answer(self.channel.close())
                        await self.wait_for_answer(self._client.close())
        finally:
            self.end("the connection is closed")
