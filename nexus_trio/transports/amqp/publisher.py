"""Publishing that is pipelined, mandatory and confirmed."""

import asyncio
import functools
import itertools
import struct
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import attrs
import pamqp.frame
from pamqp import constants, decode
from pamqp.commands import Basic

from ..._util.slices import slices
from ...messenger.errors import MessageError, TransportError
from .connection import Connection, spawn
from .frames import MAIN, PREAMBLE
from .messages import Content, Publication
from .methods import Publish
from .properties import Properties
from .settings import Settings

T = TypeVar("T")

# So much may be unconfirmed, for one caller.
_CHUNK_MESSAGES = 2000
_CHUNK_BYTES = 8 * 2**20
# So much is copied at once. It is in the broker twice, and is repeated if the process dies then.
COPY_MESSAGES = 1000
COPY_BYTES = 4 * 2**20
#: A channel's first publish to a quorum queue calls the queue's leader. If that is on a node that
#: has just gone silent, the channel hangs for over a minute, though a new leader is soon elected.
_FIRST_CONFIRM_SECONDS = 10


@attrs.define
class _Chunk:
    publications: Sequence[Publication]
    refusals: list[str | None]
    unconfirmed: int
    done: asyncio.Future[None]


class Publisher:
    def __init__(self, settings: Settings, *, after_silence: bool = False) -> None:
        self._settings = settings
        self._confirm_timeout = settings.confirm_timeout
        if after_silence:  # until the first confirm
            self._confirm_timeout = min(self._confirm_timeout, _FIRST_CONFIRM_SECONDS)
        self.connection = Connection(settings, self._on_method)
        self._sent = 0
        self._pending: dict[int, tuple[_Chunk, int]] = {}  # by the broker's count of publishes
        #: A message has found no queue, so something may have to be declared again.
        self.was_unroutable = False

    def oversize(self, content: Content, spare: int = 0) -> MessageError | None:
        """Properties go in one frame, and the broker drops a connection over a larger one."""
        size, room = len(content.properties), self.connection.properties_room - spare
        if size <= room:
            return None
        return MessageError(f"the key and headers are {size} bytes, over RabbitMQ's {room}")

    async def publish(self, publications: Sequence[Publication]) -> list[str | None]:
        """For each, `None` if the broker has it, or else why not."""
        refusals: list[str | None] = []
        chunks = slices(publications, lambda p: p.content.size, _CHUNK_BYTES, _CHUNK_MESSAGES)
        for chunk, _ in chunks:
            refusals += await self._publish_chunk(chunk)
        return refusals

    def raise_first(self, refusals: Iterable[str | None]) -> None:
        if refusal := first_refusal(refusals):
            raise self.connection.error(refusal)

    async def wait_confirmed(self) -> None:
        """Until nothing is on its way. A failure is left for its own caller to report."""
        while self._pending and self.connection.alive:
            chunk, _ = next(iter(self._pending.values()))
            with suppress(TransportError):
                await self.connection.wait_for_answer(chunk.done, self._confirm_timeout)

    async def unless_alarm(self, work: Awaitable[T]) -> T:
        """Raise as soon as an alarm holds up `work`. Neither that nor a cancellation ends it."""
        task, alarm = spawn(work), spawn(self.connection.wait_alarm(raised=True))
        try:
            either: list[asyncio.Future[Any]] = [task, alarm]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            alarm.cancel()
        if not task.done():
            self.connection.check_alarm()
        return await asyncio.shield(task)

    async def probe(self) -> None:
        """Raise unless the broker takes copies now. It tells only those who try."""
        self.connection.check_alarm()
        nowhere = Publication("", "amq.nexus-trio.probe", Content(bytes(2), b"?"))
        await self.unless_alarm(self.publish([nowhere]))

    async def _publish_chunk(self, publications: Sequence[Publication]) -> list[str | None]:
        await self.connection.wait_alarm(raised=False)
        chunk = _Chunk(publications, [], 0, asyncio.get_running_loop().create_future())
        frames: list[bytes | memoryview] = []
        places = []
        for place, publication in enumerate(publications):
            error = self.oversize(publication.content)
            chunk.refusals.append(None if error is None else str(error))
            if error is None:
                frames += self._frames(publication)
                places.append(place)
        if places:
            self.connection.write(b"".join(frames))
            chunk.unconfirmed = len(places)
            for place in places:
                self._sent += 1
                self._pending[self._sent] = chunk, place
            await self.connection.wait_for_answer(chunk.done, self._confirm_timeout)
        return chunk.refusals

    def _frames(self, publication: Publication) -> list[bytes | memoryview]:
        properties, body = publication.content.properties, publication.content.body
        room = self.connection.frame_room
        head = struct.pack(
            ">BHIHxxQ", constants.FRAME_HEADER, MAIN, PREAMBLE + len(properties), Basic.frame_id,
            len(body),
        )  # fmt: skip
        frames: list[bytes | memoryview] = [
            _method(publication.exchange, publication.routing_key),
            head + properties + constants.FRAME_END_CHAR,
        ]
        for at in range(0, len(body), room):
            part = memoryview(body)[at : at + room]  # a large body is not copied once more
            head = struct.pack(">BHI", constants.FRAME_BODY, MAIN, len(part))
            frames += head, part, constants.FRAME_END_CHAR
        return frames

    def _on_method(self, method: int, arguments: bytes, content: Content) -> None:
        if method == Basic.Return.index:
            self._returned(arguments, content)
            return
        self._confirm_timeout = self._settings.confirm_timeout
        last, multiple = int.from_bytes(arguments[:8]), arguments[8] & 1
        tags = list(itertools.takewhile(last.__ge__, self._pending)) if multiple else [last]
        for tag in tags:
            chunk, place = self._pending.pop(tag)
            if method == Basic.Nack.index:
                where = _destination(chunk.publications[place])
                chunk.refusals[place] = f"it refused a message for {where}; is the queue full?"
            chunk.unconfirmed -= 1
            if not chunk.unconfirmed and not chunk.done.done():
                chunk.done.set_result(None)

    def _returned(self, arguments: bytes, content: Content) -> None:
        """A return does not say which publish it answers, so all with its address and id fail."""
        self.was_unroutable = True
        at = 3 + arguments[2]
        size, exchange = decode.short_str(arguments[at:])
        address = exchange, decode.short_str(arguments[at + size :])[1]
        id = Properties.split(content.properties).fields.get("message_id", b"")
        for chunk, place in self._pending.values():
            publication = chunk.publications[place]
            if (
                id in publication.content.properties
                and (publication.exchange, publication.routing_key) == address
            ):
                chunk.refusals[place] = f"no queue takes messages for {_destination(publication)}"


def first_refusal(refusals: Iterable[str | None]) -> str | None:
    return next(filter(None, refusals), None)


@functools.lru_cache(maxsize=64)
def _method(exchange: str, routing_key: str) -> bytes:
    return pamqp.frame.marshal(Publish(0, exchange, routing_key, mandatory=True), MAIN)


def _destination(publication: Publication) -> str:
    if not publication.exchange:
        return repr(publication.routing_key)
    return f"the exchange {publication.exchange!r} with the routing key {publication.routing_key!r}"
