"""Reading the failed queues. What is read stays unacked, and closing puts it back in its place.

A quorum queue would count that towards its delivery limit, and drop the messages in the end. So
there each message that stays is replaced by a copy. All go round once, which keeps their order.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import attrs
from pamqp.commands import Basic

from ..._util.slices import slices
from ...messenger.errors import TransportError
from ...messenger.failed import PAGE_BYTES, FailedMessage, FailedStore
from ..page import Page
from . import quorum, topology
from .connection import Connection, RefusedError, spawn
from .content_file import ContentFile, Place
from .messages import Content, Progress, Publication, handed_back, parked_again, read_parked
from .methods import Get
from .own_queues import OwnQueues
from .pool import ConnectionPool, Use
from .publisher import COPY_BYTES, COPY_MESSAGES
from .settings import Settings

_LOCK_PAUSE_SECONDS = 0.25


@attrs.frozen
class ParkedMessage(FailedMessage):
    queue: str = attrs.field(repr=False)
    tag: int = attrs.field(repr=False)
    content: Content = attrs.field(repr=False)


class FailedReader(FailedStore):
    def __init__(
        self,
        settings: Settings,
        queues: Iterable[OwnQueues],
        pool: ConnectionPool,
        ids: Collection[str] | None,
    ) -> None:
        self._queues = list(queues)
        self._pool = pool
        self._ids = ids
        self._lock_seconds = settings.rpc_timeout
        self._connection = Connection(settings, self._on_method)
        self._unread: dict[OwnQueues, int] = {}  # counted at the start, so that reading ends
        self._quorum: set[OwnQueues] = set()
        self._held: set[int] = set()  # delivery tags
        #: Those of them that came from a quorum queue, oldest first, each with that queue.
        self._kept: dict[int, tuple[str, Place]] = {}
        self._file = ContentFile(PAGE_BYTES)
        self._answer: asyncio.Future[tuple[int, Content] | None] = asyncio.Future()
        self._working: asyncio.Future[Any] | None = None

    async def open(self) -> None:
        await self._connection.open()
        for own in sorted(self._queues, key=lambda own: own.queue):  # so no two wait for each other
            await self._lock(own)
        for own in self._queues:
            self._unread[own] = await topology.count(self._connection, own.failed) or 0
            if self._unread[own] and await topology.is_quorum(self._connection, own.failed):
                self._quorum.add(own)
        if self._quorum:  # nothing is read that could not be put back
            await (await self._pool.get(Use.COPIES)).probe()

    async def _lock(self, own: OwnQueues) -> None:
        """A second reader would not see what the first one holds, and would call it missing."""
        deadline = time.monotonic() + self._lock_seconds
        try:
            while not await topology.lock(self._connection, f"{own.prefix}failed.lock"):
                if time.monotonic() > deadline:
                    raise self._connection.error(
                        f"another command is reading {own.failed!r}; try again when it has ended"
                    )
                await asyncio.sleep(_LOCK_PAUSE_SECONDS)
        except RefusedError as error:
            if not error.says("ACCESS_REFUSED"):  # a user who may only read goes without
                raise

    async def next_page(self) -> list[FailedMessage]:
        page = Page()
        for own in self._unread:
            while not page.full and (found := await self._read(own)):
                tag, content = found
                message = read_parked(content)
                if self._ids is None or message.id in self._ids:
                    fields = attrs.asdict(message, recurse=False)
                    parked = ParkedMessage(**fields, queue=own.queue, tag=tag, content=content)
                    page.add(parked, content.size)
        return page.messages

    async def _read(self, own: OwnQueues) -> tuple[int, Content] | None:
        async def read() -> tuple[int, Content] | None:
            self._answer = asyncio.Future()
            self._connection.send([Get(0, own.failed)])
            if (found := await self._connection.wait_for_answer(self._answer)) is None:
                self._unread[own] = 0
            else:
                tag, content = found
                self._held.add(tag)
                if own in self._quorum:
                    self._kept[tag] = own.failed, self._file.write(content)
            return found

        if not self._unread[own]:
            return None
        self._unread[own] -= 1
        self._working = reading = spawn(read())
        return await asyncio.shield(reading)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._move({
            m.tag: Publication("", m.queue, handed_back(m.content, m.message_id, Progress()))
            for m in self._still_held(messages)
        })  # fmt: skip

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._ack({message.tag for message in self._still_held(messages)})

    async def finish(self) -> None:
        """Read the rest of each quorum queue that has been begun, and put all back."""
        begun = {queue for queue, _ in self._kept.values()}
        for own in self._quorum:
            while own.failed in begun and await self._read(own):
                pass
        await self._put_back()

    async def close(self) -> None:
        try:
            if self._quorum and self._connection.alive:
                with suppress(TransportError):  # they go back as they are
                    if self._working is not None and not self._working.done():
                        timeout = self._connection.liveness_timeout
                        await asyncio.wait([self._working], timeout=timeout)
                    await self._put_back()
                await asyncio.sleep(quorum.LAST_ACKS_SECONDS)
        finally:
            self._file.clear()
            await self._connection.close()

    async def _put_back(self) -> None:
        kept = [(tag, queue, place) for tag, (queue, place) in self._kept.items()]
        for chunk, _ in slices(kept, lambda each: each[2].size, COPY_BYTES, COPY_MESSAGES):
            await self._move({
                tag: Publication("", queue, parked_again(self._file.read(place)))
                for tag, queue, place in chunk
            })  # fmt: skip

    async def _move(self, publications: dict[int, Publication]) -> int:
        """Ack each, by its tag, once its copy is confirmed."""

        async def move() -> int:
            refusals = await publisher.publish(list(publications.values()))
            copied = {tag for tag, why in zip(publications, refusals, strict=True) if not why}
            count = await self._ack(copied)
            publisher.raise_first(refusals)
            return count

        publisher = await self._pool.get(Use.COPIES)
        publisher.connection.check_alarm()
        self._working = moving = spawn(move())
        return await publisher.unless_alarm(moving)

    async def _ack(self, tags: set[int]) -> int:
        for tag in tags:
            self._held.discard(tag)
            self._kept.pop(tag, None)
        self._connection.send(map(Basic.Ack, sorted(tags)))
        await self._connection.call(Basic.Qos())  # its answer shows that they are read
        return len(tags)

    def _still_held(self, messages: Sequence[FailedMessage]) -> list[ParkedMessage]:
        return [m for m in messages if isinstance(m, ParkedMessage) and m.tag in self._held]

    def _on_method(self, method: int, arguments: bytes, content: Content) -> None:
        if not self._answer.done():
            found = method == Basic.GetOk.index
            self._answer.set_result((int.from_bytes(arguments[:8]), content) if found else None)
