"""The failed store, worked out from the history in the failed topic's first partition."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from typing import Any

import attrs
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from ..._util.logs import Logger
from ...kafka._repairs import Topic
from ...messenger.errors import MessageError, TooLargeError, TransportError
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ..page import Page
from .clients import Clients
from .errors import NoTopicIdError, talking_to
from .ledger import Ledger, was_made_anew
from .metadata import restore
from .records import (
    Draft,
    Headers,
    Note,
    Record,
    first_place,
    identified,
    noted,
    own_headers,
    read_headers,
    size_of_headers,
    take_note,
)
from .writer import Writer

logger = Logger("nexus_trio.kafka")


@attrs.frozen
class ParkedRecord(FailedMessage):
    offset: int = attrs.field(repr=False)
    raw_headers: Headers = attrs.field(repr=False)


def _parked(record: Record, note: Note) -> ParkedRecord:
    headers, message_id, sent_at = read_headers(record.headers)
    message_id = message_id or first_place(note, record.topic)
    return ParkedRecord(
        note.id, record.value, headers, record.key, note.error, note.traceback, note.attempts,
        note.failed_at, record.offset, identified(record.headers, message_id, sent_at),
        message_id=message_id, sent_at=sent_at,
    )  # fmt: skip


class FailedTopic:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._settings = clients.settings
        self._name = TopicPartition(clients.settings.failed_topic, 0)
        # A message may have fitted its topic only because its producer compressed it.
        self._writers = [
            Writer(clients, self._name.topic, **changes)
            for changes in ({}, {"compression_type": "zstd"}, {"compression_type": "gzip"})
        ]
        self._topic: Topic | None = None  # as `_sync` last found it with an id
        self._syncing = asyncio.Lock()
        self._forget_all()

    def _forget_all(self) -> None:
        self._read_up_to = 0
        self._parked: dict[int, str] = {}  # ids by offset
        self._requeued: list[int] = []
        self._first_foreign = math.inf
        self._commit: tuple[int, str] | None = None  # the last copy

    async def stop(self) -> None:
        await asyncio.gather(*(writer.stop() for writer in self._writers))

    async def park(self, failures: Sequence[Failure]) -> dict[int, MessageError]:
        """Returns why, for the index of each failure that the topic refuses."""
        drafts = []
        for failure in failures:
            delivery = failure.delivery
            note = self._note(
                "parked", id=str(delivery.id), error=failure.error, traceback=failure.traceback,
                attempts=delivery.attempts, failed_at=time.time(),
            )  # fmt: skip
            headers = identified(own_headers(delivery), delivery.message_id, delivery.sent_at)
            drafts.append(noted(note, delivery.body, delivery.key, headers))
        return await self._write(drafts)

    async def copy_commit(self, commit: tuple[int, str]) -> None:
        await self.write([noted(self._note("removed", commit=commit), b"", None, ())])

    async def copied_ledger(self) -> Ledger | None:
        """For when Kafka has no commit."""
        await self._sync()
        return None if self._commit is None else restore(*self._commit)

    async def ledger(self) -> Ledger:
        """The group's place in the topic, once `count` or `find` has read its history."""
        ledger = (await self._clients.ledgers([self._name])).get(self._name)
        if ledger is None and self._commit is not None:
            ledger = restore(*self._commit)
        # A worker that has not noticed that the topic is a new one still commits the old offsets.
        if ledger is None or (self._topic and was_made_anew(ledger.origin, self._topic)):
            return Ledger(0)
        if ledger.offset > self._read_up_to:
            await self._sync()
        # A commit that is still past the end is from before the topic was truncated.
        return ledger if ledger.offset <= self._read_up_to else Ledger(0)

    async def count(self) -> tuple[int, int]:
        """How many messages are parked, and how many are requeued and not yet handled."""
        await self._sync()
        return len(self._parked), len(await self._still_requeued())

    async def find(self, ids: Collection[str] | None) -> deque[int]:
        await self._sync()
        return deque(offset for offset, id in self._parked.items() if ids is None or id in ids)

    async def read_page(self, offsets: deque[int]) -> list[FailedMessage]:
        """Read from the front of `offsets`, and take those off it."""
        if not offsets:
            return []
        page = Page()
        wanted = iter(offsets)
        offset = next(wanted)
        async with aclosing(self._read(offsets[0], offsets[-1] + 1)) as records:
            async for record in records:
                while offset < record.offset:  # it has expired
                    offset = next(wanted)
                if record.offset == offset and (note := self._take_note(record)):
                    size = len(record.value or b"") + len(record.key or b"")
                    page.add(_parked(record, note), size + size_of_headers(record.headers))
                    if page.full:
                        break
            else:
                offset = offsets[-1]
        while offsets and offsets[0] <= offset:
            offsets.popleft()
        return page.messages

    async def end(self, messages: Sequence[Any], requeue: bool) -> int:
        await self._sync(needs_id=True)
        parked = [message for message in messages if message.offset in self._parked]
        if requeue:
            drafts = [
                noted(self._note("requeued", ends=[m.offset]), m.body, m.key, m.raw_headers)
                for m in parked
            ]
        else:
            note = self._note("removed", ends=[message.offset for message in parked])
            drafts = [noted(note, b"", None, ())] if parked else []
        await self.write(drafts)
        return len(parked)

    async def trim(self) -> None:
        """Delete the start of the history, as far as nothing in it still matters."""
        needs = f"Delete on the topic {self._name.topic}"
        try:
            await self._sync(needs_id=True)
            requeued = await self._still_requeued()  # first, since others may `_sync` meanwhile
            before = int(min(self._read_up_to, self._first_foreign, *self._parked, *requeued))
            async with talking_to(self._settings, needs=needs):
                await self._clients.admin.delete_records({self._name: RecordsToDelete(before)})
        except (TransportError, NoTopicIdError) as error:
            logger.warning("The bytes of ended messages stay in the failed topic: %s", error)

    async def write(self, drafts: list[Draft]) -> None:
        for error in (await self._write(drafts)).values():
            raise error

    async def _write(self, drafts: list[Draft]) -> dict[int, MessageError]:
        plain, *compressing = self._writers
        refused = await plain.write(drafts)
        for writer in compressing:
            large = [index for index, error in refused.items() if isinstance(error, TooLargeError)]
            still = await writer.write([drafts[index] for index in large])
            for place, index in enumerate(large):
                if place not in still:
                    del refused[index]
        return refused

    async def _still_requeued(self) -> list[int]:
        if self._requeued:
            ledger = await self.ledger()
            self._requeued = [at for at in self._requeued if not ledger.is_finished(at)]
        return self._requeued

    async def _sync(self, *, needs_id: bool = False) -> None:
        """Read the history that is new since the last time. To change it `needs_id`."""
        self._settings.require_group()
        async with self._syncing:
            if (topic := await self._clients.find_topic(self._name.topic, needs="Read")) is None:
                self._forget_all()
                return
            if needs_id:
                topic = await self._clients.with_id(topic)
            offsets = (await self._clients.ranges(topic, [self._name]))[self._name]
            begin, end = offsets.start, offsets.stop
            has_expired = begin > next(iter(self._parked), begin)
            # A first id counts too, since a stale commit may have been believed without one.
            is_new = topic.id is not None and (self._topic is None or self._topic.id != topic.id)
            if has_expired or is_new or end < self._read_up_to:
                self._forget_all()
            if is_new:
                self._topic = topic
            async with aclosing(self._read(max(self._read_up_to, begin), end)) as records:
                async for record in records:
                    self._apply(record)
            self._read_up_to = end

    def _apply(self, record: Record) -> None:
        self._read_up_to = record.offset + 1
        if (note := self._take_note(record)) is None:
            self._first_foreign = min(self._first_foreign, record.offset)
            return
        for offset in note.ends:
            self._parked.pop(offset, None)
        self._commit = note.commit or self._commit
        if note.kind == "parked":
            self._parked[record.offset] = note.id
        elif note.kind == "requeued":
            self._requeued.append(record.offset)

    def _read(self, begin: int, end: int) -> AsyncGenerator[Record, None]:
        return self._clients.read(self._name, begin, end)

    def _note(self, kind: Any, **fields: Any) -> Note:
        return Note(1, kind, self._settings.topic, self._settings.require_group(), **fields)

    def _take_note(self, record: Record) -> Note | None:
        return take_note(record, self._settings.topic, self._settings.require_group())


class FailedPass(FailedStore):
    """One pass over the messages that are parked at `offsets`."""

    def __init__(self, topic: FailedTopic, offsets: deque[int]) -> None:
        self._topic = topic
        self._offsets = offsets
        #: Whether it ended a message, so that there may be something to trim.
        self.changed = False

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._topic.read_page(self._offsets)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._end(messages, requeue=True)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._end(messages, requeue=False)

    async def _end(self, messages: Sequence[FailedMessage], requeue: bool) -> int:
        count = await self._topic.end(messages, requeue)
        self.changed |= count > 0
        return count
