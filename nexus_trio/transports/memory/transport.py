"""A `MemoryBroker` as a `Transport`."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Self

import trio
from trio.lowlevel import checkpoint

from ..._bridge.postbox import postbox_of_trio
from ..._util.errors import ConfigurationError
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.sends import Send, ids_of, stamped
from ...messenger.serializer import Serializer
from ...messenger.transport import (
    MAX_MESSAGE_SIZE,
    Abilities,
    CountsByType,
    Transport,
    TransportStatistics,
)
from ..dsn import Dsn, parse_seconds, parse_size
from .broker import Entry, MemoryBroker
from .failed import MemoryFailedStore
from .listing import listed, state_of


class MemoryTransport(Transport):
    abilities = Abilities(stores_waits=True, defers=True, keeps_order=True, skips_types=True)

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
        #: Not the transport itself, which a delivery that is kept would then keep for good.
        self.receipt = object()
        self.state = self.broker.state
        if trio.lowlevel.in_trio_run():
            self.broker.state.follow_the_clock()
        self._closed = False

    @classmethod
    def from_dsn(cls, dsn: Dsn, serializer: Serializer) -> Self:
        if dsn.authority or dsn.path.strip("/"):
            raise ConfigurationError("memory:// takes no host or path: each one is its own queue")
        options = dsn.options(
            broker=_broker, redeliver_timeout=parse_seconds, max_message_size=parse_size
        )
        return cls(serializer, **options)

    def post(self, send: Send) -> list[str | None]:
        """`send_encoded`, for any thread."""
        ids: list[str | None] = []
        for part, swap in send.one_by_one():
            with self._sending(part.batch):
                if swap is None or self.broker.state.swap_now(swap):
                    self.broker.post(batch := stamped(part.batch), part.delay)
                    ids += ids_of(batch)
                else:
                    ids.append(None)
        return ids

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._begin()
        self.broker.catch_up()
        for message in batch:
            self.broker.add(message, delay)

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        await self._begin()
        self.broker.catch_up()
        deliveries = self.broker.take(limit, max_bytes, trio.current_time() + self.lease, skip)
        for delivery in deliveries:
            delivery.receipt = self.receipt
        return deliveries

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        # No polling, so that an idle hour of virtual time takes no real time.
        self.broker.postbox = postbox_of_trio()
        due = self.broker.catch_up()
        if self.broker.has_ready(skip):
            await checkpoint()
            return
        self.broker.news.clear()
        with trio.move_on_at(due):
            await self.broker.news.wait()

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        ours, lost = await self._split_by_lease(deliveries)
        for entry in ours.values():
            self.broker.remove(entry)
        return lost

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        ours, lost = await self._split_by_lease([failure.delivery for failure in failures])
        for failure in failures:
            if entry := ours.pop(failure.delivery, None):
                id, message = str(entry.id), entry.message
                self.broker.failed[id] = FailedMessage(
                    id, message.body, dict(message.headers), message.key, failure.error,
                    failure.traceback, failure.delivery.attempts, time.time(),
                    message_id=message.message_id or id, sent_at=message.sent_at,
                )  # fmt: skip
                self.broker.remove(entry)
        return lost

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._return(deliveries, self.broker.hand_back)

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._return(deliveries, self.broker.defer)

    async def _return(
        self, deliveries: Sequence[Delivery], how: Callable[[Entry], None]
    ) -> Sequence[Delivery]:
        ours, lost = await self._split_by_lease(deliveries)
        for delivery, entry in ours.items():
            entry.store(delivery, delivery.attempts)
            entry.suspect = delivery.suspect
            entry.type_name = delivery.type_name or entry.type_name
            how(entry)
        return lost

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        ours, lost = await self._split_by_lease(deliveries)
        for entry in ours.values():
            entry.expires = trio.current_time() + self.lease
        return lost

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        ours, _ = await self._split_by_lease(list(attempts))
        for delivery, entry in ours.items():
            entry.store(delivery, attempts[delivery])

    async def statistics(self) -> TransportStatistics:
        await self._begin()
        broker = self.broker
        broker.catch_up()
        in_flight, deferred = len(broker.leased), len(broker.deferred)
        ready = len(broker.entries) - in_flight - deferred
        return TransportStatistics(
            ready, len(broker.delayed) + deferred, in_flight, len(broker.failed)
        )

    async def oldest_age(self) -> float:
        await self._begin()
        self.broker.catch_up()
        ready = (e for e in self.broker.entries.values() if state_of(e) == "ready")
        now = trio.current_time()
        return now - min((min(max(e.added, e.due), now) for e in ready), default=now)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        await self._begin()
        self.broker.catch_up()
        counts = [
            Counter(message.type for message in listed(self.broker, state))
            for state in ("ready", "delayed", "in-flight")
        ]
        counts.append(Counter(message.type for message in self.broker.failed.values()))
        types = dict.fromkeys(name for each in counts for name in each)
        return {name: TransportStatistics(*(each[name] for each in counts)) for name in types}

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        await self._begin()
        self.broker.catch_up()
        found: list[QueuedMessage] = []
        for message in listed(self.broker, state):
            if len(found) == limit or max_bytes <= 0:
                break
            if type in (None, message.type):
                found.append(message)
                max_bytes -= len(message.body or b"")
        return found

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await self._begin()
        self.broker.catch_up()
        on_removed(self.broker.purge(type))

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        await self._begin()
        yield MemoryFailedStore(self.broker, ids)

    def close(self) -> None:
        self._closed = True
        for entry in list(self.broker.leased.values()):
            if entry.holder is not None and entry.holder.receipt is self.receipt:
                self.broker.hand_back(entry)

    async def _begin(self) -> None:
        await checkpoint()
        if self._closed:
            raise trio.ClosedResourceError("the transport was used after its `async with` block")

    async def _split_by_lease(
        self, deliveries: Sequence[Delivery]
    ) -> tuple[dict[Delivery, Entry], list[Delivery]]:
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


def _broker(value: object) -> MemoryBroker:
    if not isinstance(value, MemoryBroker):
        raise ValueError("expected a MemoryBroker")
    return value


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    transport = MemoryTransport.from_dsn(dsn, serializer)
    try:
        yield transport
    finally:
        transport.close()
