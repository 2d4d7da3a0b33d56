"""Every settlement but a plain ack: publish a copy, and ack the original once it is confirmed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from . import messages, topology
from .consumer import Consumer
from .holding import Holding
from .line import spawn
from .messages import Draft, Progress
from .publisher import Publisher
from .surplus import Surplus

# So much is in the broker twice at any moment, and is repeated if the process dies just then.
_CHUNK_MESSAGES = 1000
_CHUNK_BYTES = 4 * 2**20


class Copier:
    """For the deliveries of one connection."""

    def __init__(self, consumer: Consumer, publisher: Callable[[], Awaitable[Publisher]]) -> None:
        self._consumer = consumer
        self._publisher = publisher
        self._holding = Holding(consumer)
        self._surplus = Surplus(consumer)
        self._copying = asyncio.Lock()

    async def park(self, failures: Sequence[Failure]) -> None:
        by_delivery = {failure.delivery: failure for failure in failures}

        async def park(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            room, drafts = publisher.line.properties_room, {}
            for d in chunk:
                content = messages.parked(self._consumer.content_of(d), by_delivery[d], room)
                drafts[d] = Draft("", topology.failed_queue(d.receipt.queue), content)
            return await self._move(publisher, drafts)

        await self._in_chunks(by_delivery, park)

    async def release(self, progress: Mapping[Delivery, Progress]) -> None:
        """As copies, since the broker would mark the originals redelivered, like a crash's."""
        consumer = self._consumer

        async def release(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            if refusal := await self._hand_back(publisher, {d: progress[d] for d in chunk}):
                # The queue is full. A copy can wait for room in the last retry queue, and an
                # original is still taken back.
                await self._defer(publisher, {
                    d: progress[d] for d in filter(consumer.holds, chunk)
                    if _has_news(d, progress[d]) and not consumer.retries[d.receipt.queue].forbidden
                }, at_once=True)  # fmt: skip
                consumer.requeue(chunk)
            return refusal if any(map(consumer.holds, chunk)) else None

        if any(map(consumer.holds, progress)):
            # The acks free credit, on which the copies would come straight back.
            with suppress(TransportError):  # the connection is gone, and they are reported lost
                await consumer.pause()
            await self._in_chunks(progress, release)

    async def defer(self, progress: Mapping[Delivery, Progress]) -> None:
        async def defer(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            return await self._defer(publisher, {d: progress[d] for d in chunk})

        # New queues take a while, and other copies need not wait for that.
        await self._set_up_retries(progress, max(each.wait for each in progress.values()))
        await self._in_chunks(progress, defer)

    async def record(self, progress: Mapping[Delivery, Progress]) -> None:
        async def swap(publisher: Publisher, chunk: list[Delivery]) -> None:
            await self._holding.swap(publisher, {d: progress[d] for d in chunk})

        await self._holding.set_up(progress)
        await self._in_chunks(progress, swap)

    async def refresh(self, age: float) -> None:
        """Start the broker's `consumer_timeout` afresh for all that are older than `age`."""

        async def swap(publisher: Publisher, chunk: list[Delivery]) -> None:
            if old := {d: _stored(d) for d in chunk if d.receipt.since < before}:
                await self._holding.swap(publisher, old)

        before = time.monotonic() - age
        if held := self._consumer.held_since(before):
            await self._holding.set_up(held)
            await self._in_chunks(held, swap)

    async def share_surplus(self) -> None:
        """Hand back what has lain in the buffer for too long."""

        async def hand_back(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            return await self._hand_back(publisher, {d: _stored(d) for d in chunk})

        if surplus := await self._surplus.find():
            self._consumer.buffer.withdraw(surplus)
            try:
                await self._in_chunks(surplus, hand_back)
            finally:
                self._consumer.put_back(surplus)

    async def stop(self) -> None:
        """Hand back all that is left."""
        await self._consumer.stop()
        progress = {d: Progress.of(d) for d in self._consumer.held_since(time.monotonic())}
        for delivery, each in progress.items():
            if (recorded := delivery.receipt.recorded) and recorded.delay == each.delay:
                each.due = recorded.due  # that wait is partly over
        await self.release(progress)

    async def _in_chunks(
        self,
        deliveries: Collection[Delivery],
        work: Callable[[Publisher, list[Delivery]], Awaitable[str | None]],
    ) -> None:
        """One chunk at a time among all callers, so no delivery is ever copied twice at once.

        `work` returns the broker's reason if it refused a copy. The other chunks still go ahead.
        """

        async def run() -> None:
            refusals = []
            for chunk in _chunks(filter(self._consumer.holds, deliveries)):
                async with self._copying:
                    publisher = await self._publisher()
                    if held := list(filter(self._consumer.holds, chunk)):
                        refusals.append(await work(publisher, held))
            if refusal := next(filter(None, refusals), None):
                raise self._consumer.line.error(refusal)

        if deliveries:
            # A cancellation between a copy and its ack would double the message.
            await asyncio.shield(spawn(run()))

    async def _hand_back(
        self, publisher: Publisher, progress: Mapping[Delivery, Progress]
    ) -> str | None:
        drafts = {}
        for d, each in progress.items():
            content = messages.handed_back(self._consumer.content_of(d), str(d.id), each)
            drafts[d] = Draft("", d.receipt.queue, content)
        return await self._move(publisher, drafts)

    async def _defer(
        self, publisher: Publisher, progress: Mapping[Delivery, Progress], *, at_once: bool = False
    ) -> str | None:
        consumer, retries, drafts = self._consumer, self._consumer.retries, {}
        longest = 0 if at_once else max(each.wait for each in progress.values())
        await self._set_up_retries(progress, longest)
        for d in filter(consumer.holds, progress):
            wait = progress[d].wait
            content = messages.deferred(consumer.content_of(d), str(d.id), progress[d], wait)
            drafts[d] = Draft(*retries[d.receipt.queue].address(min(wait, longest)), content)
        try:
            return await self._move(publisher, drafts)
        finally:
            for delivery in filter(consumer.holds, drafts):
                retries[delivery.receipt.queue].distrust()

    async def _set_up_retries(self, deliveries: Iterable[Delivery], longest: float) -> None:
        line = (await self._publisher()).line
        for queue in {d.receipt.queue for d in deliveries}:
            await self._consumer.retries[queue].set_up(line, longest)

    async def _move(self, publisher: Publisher, drafts: Mapping[Delivery, Draft]) -> str | None:
        """Ack each whose copy is confirmed. Returns why another's was not."""
        refusals = await publisher.publish(list(drafts.values()))
        with suppress(TransportError):  # the connection is gone, and they are reported lost
            await self._consumer.ack(d for d, why in zip(drafts, refusals, strict=True) if not why)
        return next(filter(None, refusals), None)


def _chunks(deliveries: Iterable[Delivery]) -> Iterator[list[Delivery]]:
    chunk: list[Delivery] = []
    size = 0
    for delivery in deliveries:
        chunk.append(delivery)
        size += delivery.size
        if len(chunk) >= _CHUNK_MESSAGES or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _stored(delivery: Delivery) -> Progress:
    """What the broker has for it, for a copy that the receiver did not ask for."""
    recorded: Progress | None = delivery.receipt.recorded
    return recorded or Progress(delivery.attempts, delivery.crashes, delivery.suspect)


def _has_news(delivery: Delivery, progress: Progress) -> bool:
    """Whether the original would not do. A stand-in never does, as it is in another queue."""
    return bool(delivery.receipt.recorded or progress.attempts or progress.crashes or progress.wait)
