"""`memory://`: a whole broker in this process, with no thread, on Trio's clock."""

import heapq
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager

import attrs
import trio
from trio.lowlevel import checkpoint

from ..actors.errors import ConfigurationError
from ..messenger.envelope import Delivery, Outgoing
from ..messenger.failed import PAGE_BYTES, PAGE_MESSAGES, FailedMessage, FailedStore, Failure
from ..messenger.serializer import Serializer
from ..messenger.transport import MAX_MESSAGE_SIZE, Transport, TransportStatistics, id_set
from .dsn import Dsn, parse_seconds, parse_size


@attrs.define(eq=False)
class _Entry:
    id: int
    message: Outgoing
    attempts: int = 0
    suspect: bool = False
    holder: Delivery | None = None
    expires: float = math.inf


class MemoryBroker:
    """The queue itself. Transports share one if it is given as their option `broker`.

    Of the messages with one key, only the first is ever ready. Whoever leases it may take those
    behind it too, so a key is with one worker at a time.
    """

    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}
        self.leased: dict[int, _Entry] = {}
        self.delayed: list[tuple[float, int, Outgoing]] = []  # a heap
        self.failed: dict[str, FailedMessage] = {}
        self.news = trio.Event()
        self._ready: list[int] = []  # a heap
        self._by_key: dict[bytes, OrderedDict[int, _Entry]] = {}
        self._next_expiry = math.inf  # or earlier
        self._ids = itertools.count(1)

    def add(self, message: Outgoing, delay: float = 0) -> None:
        id = next(self._ids)
        if delay:
            heapq.heappush(self.delayed, (trio.current_time() + delay, id, message))
            self._announce()
            return
        entry = self.entries[id] = _Entry(id, message)
        if message.key is not None:
            self._by_key.setdefault(message.key, OrderedDict())[id] = entry
        self._offer(entry)

    def take(self, limit: int, max_bytes: int, expires: float) -> list[Delivery]:
        taken: list[_Entry] = []
        while self._ready and len(taken) < limit and max_bytes > 0:
            taken.append(self.entries[heapq.heappop(self._ready)])
            max_bytes -= len(taken[-1].message.body or b"")
        keys = [entry.message.key for entry in taken if entry.message.key is not None]
        share = math.ceil(max(limit - len(taken), 0) / (len(keys) or 1))
        behind = [entry for key in keys for entry in self._behind_first(key, share)]
        for entry in sorted(behind, key=lambda e: e.id):
            if len(taken) >= limit or max_bytes <= 0:
                break
            taken.append(entry)
            max_bytes -= len(entry.message.body or b"")
        return [self._lease(entry, expires) for entry in sorted(taken, key=lambda e: e.id)]

    def hand_back(self, entry: _Entry) -> None:
        entry.holder = None
        del self.leased[entry.id]
        self._offer(entry)

    def remove(self, entry: _Entry) -> None:
        del self.entries[entry.id], self.leased[entry.id]
        if (key := entry.message.key) is not None:
            line = self._by_key[key]
            was_first = next(iter(line)) == entry.id
            del line[entry.id]
            if not line:
                del self._by_key[key]
            elif was_first and (successor := next(iter(line.values()))).holder is None:
                self._offer(successor)

    def catch_up(self) -> float:
        """Act on the delays and leases that have run out. Returns when the next may."""
        now = trio.current_time()
        while self.delayed and self.delayed[0][0] <= now:
            self.add(heapq.heappop(self.delayed)[2])
        if self._next_expiry <= now:
            for entry in [entry for entry in self.leased.values() if entry.expires <= now]:
                entry.suspect = True
                self.hand_back(entry)
            self._next_expiry = min((e.expires for e in self.leased.values()), default=math.inf)
        return min(self._next_expiry, self.delayed[0][0] if self.delayed else math.inf)

    def has_ready(self) -> bool:
        return bool(self._ready)

    def _behind_first(self, key: bytes, count: int) -> Iterator[_Entry]:
        line = itertools.islice(self._by_key[key].values(), 1, 1 + count)
        return itertools.takewhile(lambda entry: entry.holder is None, line)

    def _lease(self, entry: _Entry, expires: float) -> Delivery:
        message = entry.message
        entry.holder = Delivery(
            entry.id, message.body, dict(message.headers), message.key, entry.attempts,
            entry.suspect,
        )  # fmt: skip
        entry.expires = expires
        self.leased[entry.id] = entry
        self._next_expiry = min(self._next_expiry, expires)
        return entry.holder

    def _offer(self, entry: _Entry) -> None:
        key = entry.message.key
        if key is None or next(iter(self._by_key[key])) == entry.id:
            heapq.heappush(self._ready, entry.id)
            self._announce()

    def _announce(self) -> None:
        if self.news.statistics().tasks_waiting:
            self.news.set()
            self.news = trio.Event()


class MemoryTransport(Transport):
    def __init__(
        self,
        serializer: Serializer,
        broker: MemoryBroker | None = None,
        redeliver_timeout: float = 30,
        max_message_size: int = MAX_MESSAGE_SIZE,
    ) -> None:
        super().__init__(serializer, max_message_size)
        self.broker = broker or MemoryBroker()
        self.lease = redeliver_timeout
        self.attributes = {"messaging.system": "memory"}
        self._closed = False

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._begin()
        self.broker.catch_up()
        for message in batch:
            self.broker.add(message, delay)

    async def get(self, limit: int, max_bytes: int) -> Sequence[Delivery]:
        await self._begin()
        self.broker.catch_up()
        deliveries = self.broker.take(limit, max_bytes, trio.current_time() + self.lease)
        for delivery in deliveries:
            delivery.receipt = self
        return deliveries

    async def wait(self, timeout: float) -> None:
        # No polling, so that an idle hour of virtual time takes no real time.
        due = self.broker.catch_up()
        if self.broker.has_ready():
            await checkpoint()
            return
        with trio.move_on_at(due):
            await self.broker.news.wait()

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        ours, lost = await self._sort(deliveries)
        for entry in ours.values():
            self.broker.remove(entry)
        return lost

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        ours, lost = await self._sort([failure.delivery for failure in failures])
        for failure in failures:
            if entry := ours.pop(failure.delivery, None):
                id, message = str(entry.id), entry.message
                self.broker.failed[id] = FailedMessage(
                    id, message.body, dict(message.headers), message.key, failure.error,
                    failure.traceback, failure.delivery.attempts, time.time(),
                )  # fmt: skip
                self.broker.remove(entry)
        return lost

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        ours, lost = await self._sort(deliveries)
        for delivery, entry in ours.items():
            entry.attempts, entry.suspect = delivery.attempts, delivery.suspect
            self.broker.hand_back(entry)
        return lost

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        ours, lost = await self._sort(deliveries)
        for entry in ours.values():
            entry.expires = trio.current_time() + self.lease
        return lost

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        ours, _ = await self._sort(list(attempts))
        for delivery, entry in ours.items():
            entry.attempts = attempts[delivery]

    async def statistics(self) -> TransportStatistics:
        await self._begin()
        broker = self.broker
        broker.catch_up()
        in_flight = len(broker.leased)
        return TransportStatistics(
            len(broker.entries) - in_flight, len(broker.delayed), in_flight, len(broker.failed)
        )

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        await self._begin()
        wanted = None if ids is None else id_set(ids)
        parked = [m for m in self.broker.failed.values() if wanted is None or m.id in wanted]
        yield _FailedStore(self.broker, sorted(parked, key=lambda message: int(message.id)))

    def close(self) -> None:
        self._closed = True
        for entry in list(self.broker.leased.values()):
            if entry.holder is not None and entry.holder.receipt is self:
                self.broker.hand_back(entry)

    async def _begin(self) -> None:
        await checkpoint()
        if self._closed:
            raise trio.ClosedResourceError("the transport was used after its `async with` block")

    async def _sort(
        self, deliveries: Sequence[Delivery]
    ) -> tuple[dict[Delivery, _Entry], list[Delivery]]:
        """The deliveries that are still ours, with their entries, and those that are not."""
        await self._begin()
        ours, lost = {}, []
        for delivery in deliveries:
            entry = self.broker.leased.get(int(delivery.id))
            if entry is not None and entry.holder is delivery:
                ours[delivery] = entry
            else:
                lost.append(delivery)
        return ours, lost


class _FailedStore(FailedStore):
    def __init__(self, broker: MemoryBroker, messages: list[FailedMessage]) -> None:
        self._broker = broker
        self._messages = iter(messages)

    async def next_page(self) -> Sequence[FailedMessage]:
        await checkpoint()
        page, size = [], 0
        for message in itertools.islice(self._messages, PAGE_MESSAGES):
            page.append(message)
            size += len(message.body or b"")
            if size >= PAGE_BYTES:
                break
        return page

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        found = await self._pop(messages)
        self._broker.catch_up()  # what is due by now goes first
        for message in found:
            self._broker.add(Outgoing(message.body, message.headers, message.key))
        return len(found)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return len(await self._pop(messages))

    async def _pop(self, messages: Sequence[FailedMessage]) -> list[FailedMessage]:
        await checkpoint()
        return [m for m in messages if self._broker.failed.pop(m.id, None) is not None]


def _broker(value: object) -> MemoryBroker:
    if not isinstance(value, MemoryBroker):
        raise ValueError("expected a MemoryBroker")
    return value


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    if dsn.authority or dsn.path.strip("/"):
        raise ConfigurationError("memory:// takes no host or path: each one is its own queue")
    options = dsn.options(
        broker=_broker, redeliver_timeout=parse_seconds, max_message_size=parse_size
    )
    transport = MemoryTransport(serializer, **options)
    try:
        yield transport
    finally:
        transport.close()
