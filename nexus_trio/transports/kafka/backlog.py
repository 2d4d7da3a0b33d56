"""What the group has not finished, read from its commits without joining it."""

import heapq
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from contextlib import aclosing

import attrs
from aiokafka import TopicPartition

from ...kafka._repairs import Operation, Topic
from ...messenger.envelope import text_or_bytes
from ...messenger.queued import QueuedMessage
from ...messenger.scans import Scan
from ...messenger.transport import CountsByType, TransportStatistics
from .clients import WORTH_A_SEEK, Clients
from .errors import NotAllowedError
from .failed import FailedTopic
from .ledger import Ledger, origin_of, was_made_anew
from .records import Record, read_headers, take_note

#: A fetch brings many records, so this many of them are read even when a scan's time is up.
_ALWAYS_READ = 100


@attrs.frozen
class Lag:
    """The group's place in one partition, at one moment."""

    name: TopicPartition
    ledger: Ledger
    #: Those that can be read. Later ones are left out, so that reading ends.
    offsets: range

    @property
    def count(self) -> int:
        return self.ledger.unfinished(self.offsets.start, self.offsets.stop)

    def spans(self, begin: int) -> Iterator[range]:
        """They cover the unfinished offsets from `begin` on, and leave out the long gaps."""
        first = last = max(begin, self.offsets.start)
        for offset in (*self.ledger.pending, self.ledger.frontier):
            if first == last or offset > last + WORTH_A_SEEK:
                yield range(first, last)
                first = last = max(offset, last)
            last = max(last, min(offset + 1, self.offsets.stop))
        yield range(first, self.offsets.stop)


def type_of(record: Record) -> str | None:
    name = text_or_bytes(dict(record.headers).get("type"))
    return name if isinstance(name, str) else None


class Backlog:
    """A commit does not tell what is in flight, so all of it is `ready`."""

    def __init__(self, clients: Clients, failed: FailedTopic, *, needs_ids: bool = False) -> None:
        self._clients = clients
        self._settings = clients.settings
        self._failed = failed
        self._needs_ids = needs_ids

    async def statistics(self) -> TransportStatistics:
        lag = sum(each.count for each in await self._of_the_topic())
        parked, requeued = await self._failed.count() if self._settings.group else (0, 0)
        return TransportStatistics(lag + requeued, 0, 0, parked)

    async def statistics_by_type(self, scan: Scan) -> CountsByType:
        ready, parked = Counter[str | None](), Counter[str | None]()
        for lag, share in _with_shares(await self.lags(), scan):
            async with aclosing(self._scan(lag, scan, share)) as records:
                async for record in records:
                    ready[type_of(record)] += 1
        if self._settings.group:
            offsets = await self._failed.find(None)
            while offsets:
                names = [each.headers.get("type") for each in await self._failed.read_page(offsets)]
                parked.update(name if isinstance(name, str) else None for name in names)
                scan.read += len(names)
                if offsets and scan.gives_up():
                    break
        return {n: TransportStatistics(ready[n], 0, 0, parked[n]) for n in ready + parked}

    async def oldest_age(self, only: Collection[TopicPartition] | None = None) -> float | None:
        """`None` for a user who may not read the topic, since `stats` must work for them."""
        if (await self._clients.topic(self._settings.topic)).forbids(Operation.Read):
            return None
        try:
            ages = [await self._oldest_age_in(lag) for lag in await self.lags(only)]
        except NotAllowedError:
            return None  # a broker before 2.8 does not list permissions
        return None if None in ages else max([0.0, *filter(None, ages)])

    async def _oldest_age_in(self, lag: Lag) -> float | None:
        """The commit has the due times of retries, so only the first other message is read."""
        ledger = lag.ledger
        dues = [each.due for at, each in ledger.histories.items() if each.due and at in lag.offsets]
        overdue = time.monotonic() - min(dues) if dues else 0
        begin = next((at for at in ledger.pending if not ledger.history(at).due), ledger.frontier)
        async with aclosing(self.unfinished(lag, begin, read_ahead=False)) as records:
            async for record in records:
                if self.is_message(record) and not ledger.history(record.offset).due:
                    # A requeued message has waited since it was requeued.
                    is_requeued = record.topic != self._settings.topic
                    since = _timestamp(record) if is_requeued else _queued(record, ledger).sent_at
                    return None if since is None else max(overdue, time.time() - since)
        return overdue

    async def peek(
        self, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> list[QueuedMessage]:
        """Each partition keeps its order, and the times of sending decide between them."""
        found: list[QueuedMessage] = []
        for lag, share in _with_shares(await self.lags(), scan):
            its: list[QueuedMessage] = []
            size = 0
            async with aclosing(self._scan(lag, scan, share)) as records:
                async for record in records:
                    if type is None or type_of(record) == type:
                        its.append(_queued(record, lag.ledger))
                        size += len(record.value or b"")
                        if len(its) >= limit or size >= max_bytes:
                            break
            merged = heapq.merge(found, its, key=lambda message: message.sent_at or 0)
            found = _first(merged, limit, max_bytes)
        return found

    async def _scan(self, lag: Lag, scan: Scan, share: float) -> AsyncGenerator[Record, None]:
        """The partition's unfinished messages, until `share` of the scan's time is gone."""
        count = 0
        async with aclosing(self.unfinished(lag)) as records:
            async for record in records:
                if (count := count + 1) > _ALWAYS_READ and scan.gives_up(share):
                    return
                if self.is_message(record):
                    scan.read += 1
                    yield record

    async def lags(self, only: Collection[TopicPartition] | None = None) -> list[Lag]:
        """One for each partition that has unfinished messages, the failed topic's included."""
        lags = await self._of_the_topic(only)
        name = TopicPartition(self._settings.failed_topic, 0)
        is_wanted = self._settings.group and (only is None or name in only)
        if is_wanted and (await self._failed.count())[1]:
            topic, ledger = await self._topic(name.topic), await self._failed.ledger()
            offsets = (await self._clients.ranges(topic, [name]))[name]
            lags.append(_lag(topic, name, ledger, offsets))
        return [lag for lag in lags if lag.count]

    async def _of_the_topic(self, only: Collection[TopicPartition] | None = None) -> list[Lag]:
        settings = self._settings
        topic = await self._topic(settings.topic)
        if not (names := [name for name in topic.leaders if only is None or name in only]):
            return []
        ledgers = await self._clients.ledgers(names) if settings.group else {}
        return [
            _lag(topic, name, ledgers.get(name) or Ledger(settings.start_in(offsets)), offsets)
            for name, offsets in sorted((await self._clients.ranges(topic, names)).items())
        ]

    async def _topic(self, name: str) -> Topic:
        topic = await self._clients.topic(name)
        return await self._clients.with_id(topic) if self._needs_ids else topic

    async def unfinished(
        self, lag: Lag, begin: int = 0, *, read_ahead: bool = True
    ) -> AsyncGenerator[Record, None]:
        for span in lag.spans(begin):
            reading = self._clients.read(lag.name, span.start, span.stop, read_ahead=read_ahead)
            async with aclosing(reading) as records:
                async for record in records:
                    if not lag.ledger.is_finished(record.offset):
                        yield record

    def is_message(self, record: Record) -> bool:
        """In the failed topic, only requeued records are messages. This takes their note off."""
        if record.topic == self._settings.topic:
            return True
        note = take_note(record, self._settings.topic, self._settings.require_group())
        return note is not None and note.kind == "requeued"


def _with_shares(lags: list[Lag], scan: Scan) -> Iterator[tuple[Lag, float]]:
    """The partitions share the time, since a flood with one key is all in one of them."""
    for place, lag in enumerate(lags, 1):
        if scan.gives_up():
            return
        yield lag, place / len(lags)


def _lag(topic: Topic, name: TopicPartition, ledger: Ledger, offsets: range) -> Lag:
    """Ask for `ledger` before `offsets`, or a commit between the two could lie past the end."""
    if ledger.offset > offsets.stop or was_made_anew(ledger.origin, topic):
        ledger = Ledger(0)  # it will be read from the start
    ledger.origin = origin_of(topic) or ledger.origin
    return Lag(name, ledger, offsets)


def _timestamp(record: Record) -> float | None:
    return record.timestamp / 1000 if (record.timestamp or 0) > 0 else None


def _queued(record: Record, ledger: Ledger) -> QueuedMessage:
    _, message_id, sent_at = read_headers(record.headers)
    history = ledger.history(record.offset)
    wait = history.due - time.monotonic()
    return QueuedMessage(
        message_id=message_id or f"{record.topic}-{record.partition}-{record.offset}",
        type=type_of(record), state="ready", sent_at=sent_at or _timestamp(record),
        due=time.time() + wait if wait > 0 else None, attempts=history.attempts,
        key=record.key, body=record.value,
    )  # fmt: skip


def _first(messages: Iterable[QueuedMessage], limit: int, max_bytes: int) -> list[QueuedMessage]:
    first: list[QueuedMessage] = []
    for message in messages:
        if len(first) >= limit or max_bytes <= 0:
            break
        first.append(message)
        max_bytes -= len(message.body or b"")
    return first
