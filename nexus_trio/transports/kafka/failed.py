"""The failed store, worked out from the history in the failed topic's first partition."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from typing import Any

import attrs
from aiokafka import TopicPartition, errors
from aiokafka.admin import NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.errors import TransportError
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ..page import Page
from .clients import Clients, talking_to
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
from .settings import LARGEST_RECORD

logger = Logger("nexus_trio.kafka")

_NOTE_BYTES = 64 * 2**10  # ample for a capped error and traceback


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
        self._exists = False
        self._syncing = asyncio.Lock()
        self._forget_all()

    def _forget_all(self) -> None:
        self._read_up_to = 0
        self._parked: dict[int, str] = {}  # ids by offset
        self._requeued: list[int] = []
        self._first_foreign = math.inf

    async def prepare(self) -> None:
        """Make the topic if it is missing, and refuse one that would lose what is parked."""
        admin, topic = self._clients.admin, self._name.topic
        async with talking_to(self._settings):
            if (found := await self._configuration(topic)) is None:
                keep = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
                new = NewTopic(
                    topic, 1, 1, None, {**keep, "max.message.bytes": str(LARGEST_RECORD)}
                )
                new.replication_factor = await self._replication_factor()
                [(_, code, message)] = (await admin.create_topics([new])).topic_errors
                if code not in (0, errors.TopicAlreadyExistsError.errno):
                    raise TransportError(
                        f"cannot create the failed topic {topic}: {message}. "
                        "Create it yourself, or name another with ?failed_topic="
                    )
            elif "compact" in found.get("cleanup.policy", ""):
                raise ConfigurationError(
                    f"the failed topic {topic} is compacted, which would drop parked messages "
                    "that share a key; set its cleanup.policy to delete"
                )
            else:
                await self._warn_of_limits(found)
            await self._clients.partitions(topic)
        self._exists = True

    async def _warn_of_limits(self, found: dict[str, str]) -> None:
        topic, source = self._name.topic, self._settings.topic
        if {found.get("retention.ms", "-1"), found.get("retention.bytes", "-1")} != {"-1"}:
            logger.warning("%s has a retention limit, so parked messages will expire", topic)
        largest = int((await self._configuration(source) or {}).get("max.message.bytes", 0))
        if int(found.get("max.message.bytes", LARGEST_RECORD)) < largest + _NOTE_BYTES:
            logger.warning(
                "The largest messages of %s cannot be parked, and would stay unsettled: "
                "raise max.message.bytes of %s to %d or more", source, topic, largest + _NOTE_BYTES,
            )  # fmt: skip

    async def _replication_factor(self) -> int:
        """As safe as the topic that the messages come from."""
        [found] = await self._clients.admin.describe_topics([self._settings.topic])
        return max((len(each["replicas"]) for each in found["partitions"]), default=1)

    async def _configuration(self, topic: str) -> dict[str, str] | None:
        # Not a metadata request, which could make the broker create it with a retention limit.
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        [response] = await self._clients.admin.describe_configs([resource])
        [(code, _, _, _, entries)] = response.resources
        if code == errors.UnknownTopicOrPartitionError.errno:
            return None
        if code and topic not in await self._clients.admin.list_topics():
            return None  # we may not read its settings, but that says nothing of whether it exists
        return {name: value for name, value, *_ in entries}

    async def park(self, failures: Sequence[Failure]) -> None:
        drafts = []
        for failure in failures:
            delivery = failure.delivery
            note = self._note(
                "parked", id=str(delivery.id), error=failure.error, traceback=failure.traceback,
                attempts=delivery.attempts, failed_at=time.time(),
            )  # fmt: skip
            headers = identified(own_headers(delivery), delivery.message_id, delivery.sent_at)
            drafts.append(noted(note, delivery.body, delivery.key, headers))
        await self._write(drafts)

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
        await self._sync()
        parked = [message for message in messages if message.offset in self._parked]
        if requeue:
            drafts = [
                noted(self._note("requeued", ends=[m.offset]), m.body, m.key, m.raw_headers)
                for m in parked
            ]
        else:
            note = self._note("removed", ends=[message.offset for message in parked])
            drafts = [noted(note, b"", None, ())] if parked else []
        await self._write(drafts)
        return len(parked)

    async def trim(self) -> None:
        """Delete the start of the history, as far as nothing in it still matters."""
        await self._sync()
        needed = [*self._parked, *await self._still_requeued(), self._first_foreign]
        before = int(min(self._read_up_to, *needed))
        try:
            async with talking_to(self._settings):
                await self._clients.admin.delete_records({self._name: RecordsToDelete(before)})
        except TransportError as error:
            logger.warning("The bytes of ended messages stay in the failed topic: %s", error)

    async def _write(self, drafts: list[Draft]) -> None:
        await self._clients.write(self._name.topic, drafts, self._name.partition)

    async def _still_requeued(self) -> list[int]:
        if self._requeued:
            async with talking_to(self._settings):
                ledger = (await self._clients.ledgers([self._name])).get(self._name)
            if ledger is not None:
                self._requeued = [at for at in self._requeued if not ledger.is_finished(at)]
        return self._requeued

    async def _sync(self) -> None:
        """Read the history that is new since the last time."""
        self._settings.require_group()
        async with self._syncing:
            async with talking_to(self._settings):
                if not self._exists and await self._configuration(self._name.topic) is None:
                    return
                self._exists = True
                async with self._clients.reader() as reader:
                    begin = (await reader.beginning_offsets([self._name]))[self._name]
                    end = (await reader.end_offsets([self._name]))[self._name]
            if end < self._read_up_to or begin > next(iter(self._parked), begin):
                self._forget_all()  # it was made anew, or has expired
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
        if note.kind == "parked":
            self._parked[record.offset] = note.id
        elif note.kind == "requeued":
            self._requeued.append(record.offset)

    async def _read(self, begin: int, end: int) -> AsyncGenerator[Record, None]:
        if begin >= end:
            return
        async with self._clients.reader() as reader:
            reader.assign([self._name])
            reader.seek(self._name, begin)
            while begin < end:
                async with talking_to(self._settings):
                    records: list[Record] = []
                    while not records and begin < end:
                        records = (await reader.getmany(timeout_ms=100)).get(self._name, [])
                        begin = await reader.position(self._name)
                for record in records:
                    if record.offset < end:
                        yield record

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
