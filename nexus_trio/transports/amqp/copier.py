"""Every settlement but a plain ack: publish a copy, and ack the original once it is confirmed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress

from ..._util.slices import slices
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from . import messages
from .connection import shielded
from .consumer import Consumer
from .holding import HoldingQueues
from .messages import Progress, Publication
from .own_queues import OwnQueues
from .pool import ConnectionPool, Use
from .publisher import COPY_BYTES, COPY_MESSAGES, Publisher, first_refusal
from .surplus import Surplus

#: Copies one chunk, and returns the broker's reason if it refused a copy. Other chunks go ahead.
_Work = Callable[[Publisher, list[Delivery]], Awaitable[str | None]]


class Copier:
    """For the deliveries of one connection."""

    def __init__(
        self, consumer: Consumer, pool: ConnectionPool, prepare: Callable[[], Awaitable[None]]
    ) -> None:
        self._consumer = consumer
        self._pool = pool
        self._prepare = prepare
        self._holding = HoldingQueues(consumer, pool)
        self._surplus = Surplus(consumer)
        self._copying = asyncio.Lock()

    async def park(self, failures: Sequence[Failure]) -> None:
        by_delivery = {failure.delivery: failure for failure in failures}

        async def park(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            room, publications = publisher.connection.properties_room, {}
            for d in chunk:
                content = messages.parked(self._consumer.content_of(d), by_delivery[d], room)
                publications[d] = Publication("", self._own(d).failed, content)
            return await self._move(publisher, publications)

        await self._wait_saved({d: self._own(d).failed for d in by_delivery})
        await self._in_chunks(by_delivery, park)

    async def release(self, progress: Mapping[Delivery, Progress]) -> None:
        """As copies, since the broker would mark the originals redelivered, like a crash's."""
        consumer = self._consumer

        async def release(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            return await self._hand_back_or_defer(publisher, {d: progress[d] for d in chunk})

        if any(map(consumer.holds, progress)):
            self._pool.check_alarm(Use.COPIES)
            # The acks free credit, on which the copies would come straight back.
            with suppress(TransportError):  # the connection is gone, and they are reported lost
                await consumer.pause()
            await self._in_chunks(progress, release)

    async def defer(self, progress: Mapping[Delivery, Progress]) -> None:
        async def defer(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            return await self._defer(publisher, {d: progress[d] for d in chunk})

        # New queues take a while, and other copies need not wait for that.
        await self._wait_saved(self._wait_queues(progress))
        await self._in_chunks(progress, defer)

    async def move_on(self) -> list[Delivery]:
        """Send what is in transit to its next wait queue, or home. Returns what that was."""

        async def move_on(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            stored = {d: Progress.stored(d) for d in chunk}
            waiting = {d: each for d, each in stored.items() if d.receipt.stay_ends and each.wait}
            due = {d: each for d, each in stored.items() if d not in waiting}
            refusal = await self._hand_back_or_defer(publisher, due)
            return await self._defer(publisher, waiting) or refusal

        consumer = self._consumer
        if deliveries := list(consumer.in_transit):
            try:
                await self._in_chunks(deliveries, move_on)
            finally:
                consumer.in_transit.discard([d for d in deliveries if not consumer.holds(d)])
        return deliveries

    async def record(self, progress: Mapping[Delivery, Progress]) -> None:
        async def swap(publisher: Publisher, chunk: list[Delivery]) -> None:
            await self._holding.swap(publisher, {d: progress[d] for d in chunk})

        await self._holding.set_up(progress)
        await self._in_chunks(progress, swap)

    async def refresh(self, deliveries: Collection[Delivery]) -> None:
        """Swap these for stand-ins that say the same."""

        async def swap(publisher: Publisher, chunk: list[Delivery]) -> None:
            if old := {d: Progress.stored(d) for d in chunk if d.receipt.since < began}:
                await self._holding.swap(publisher, old)

        began = time.monotonic()
        await self._holding.set_up(deliveries)
        await self._in_chunks(deliveries, swap)

    async def share_surplus(self) -> None:
        """Hand back what has lain in the buffer for too long."""

        async def hand_back(publisher: Publisher, chunk: list[Delivery]) -> str | None:
            return await self._hand_back(publisher, {d: Progress.stored(d) for d in chunk})

        if surplus := await self._surplus.find():
            self._pool.check_alarm(Use.COPIES)
            self._consumer.buffer.withdraw(surplus)
            try:
                # It waits an alarm out, or it would put back what is then handed back after all.
                await shielded(self._copy(surplus, hand_back))
            finally:
                self._consumer.put_back(surplus)

    async def stop(self) -> None:
        """Hand back all that is left."""
        await self._consumer.stop()
        await self.move_on()
        progress = {d: Progress.of(d) for d in self._consumer.held_since(time.monotonic())}
        for delivery, each in progress.items():
            if (recorded := delivery.receipt.recorded) and recorded.delay == each.delay:
                each.due = recorded.due  # that wait is partly over
        await self.release(progress)

    async def _in_chunks(self, deliveries: Collection[Delivery], work: _Work) -> None:
        """Neither a cancellation nor an alarm comes between a copy and its ack, and doubles it."""
        if deliveries:
            publisher = await self._pool.get(Use.COPIES)
            publisher.connection.check_alarm()
            await publisher.unless_alarm(self._copy(deliveries, work))

    async def _copy(self, deliveries: Collection[Delivery], work: _Work) -> None:
        """One chunk at a time among all callers, so no delivery is ever copied twice at once."""
        refusals, ours = [], list(filter(self._consumer.holds, deliveries))
        for chunk, _ in slices(ours, lambda d: d.size, COPY_BYTES, COPY_MESSAGES):
            async with self._copying:
                publisher = await self._pool.get(Use.COPIES)
                if publisher.was_unroutable:
                    await self._prepare()
                    publisher.was_unroutable = False
                if held := list(filter(self._consumer.holds, chunk)):
                    refusals.append(await work(publisher, held))
        if refusal := first_refusal(refusals):
            raise self._consumer.connection.error(refusal)

    async def _hand_back_or_defer(
        self, publisher: Publisher, progress: Mapping[Delivery, Progress]
    ) -> str | None:
        """If the queue is full, a copy waits for room in a wait queue."""
        if await self._hand_back(publisher, progress):
            return await self._defer(publisher, progress)
        return None

    async def _hand_back(
        self, publisher: Publisher, progress: Mapping[Delivery, Progress]
    ) -> str | None:
        publications = {}
        for d, each in progress.items():
            content = messages.handed_back(self._consumer.content_of(d), str(d.id), each)
            publications[d] = Publication("", d.receipt.queue, content)
        return await self._move(publisher, publications)

    async def _defer(
        self, publisher: Publisher, progress: Mapping[Delivery, Progress]
    ) -> str | None:
        await self._wait_saved(targets := self._wait_queues(progress))
        consumer, publications = self._consumer, {}
        for d in filter(consumer.holds, progress):
            content = messages.deferred(consumer.content_of(d), str(d.id), progress[d])
            publications[d] = Publication("", targets[d], content)
        return await self._move(publisher, publications)

    def _wait_queues(self, progress: Mapping[Delivery, Progress]) -> dict[Delivery, str]:
        stuck = self._consumer.stuck
        return {d: self._own(d).wait_queue(each.wait, stuck) for d, each in progress.items()}

    async def _wait_saved(self, targets: Mapping[Delivery, str]) -> None:
        for own, name in {(self._own(d), name) for d, name in targets.items()}:
            if own.is_quorum:  # or a classic one would need the connection for nothing
                await own.wait_saved(await self._pool.for_queries(), name)

    def _own(self, delivery: Delivery) -> OwnQueues:
        return self._consumer.own[delivery.receipt.queue]

    async def _move(
        self, publisher: Publisher, publications: Mapping[Delivery, Publication]
    ) -> str | None:
        """Ack each whose copy is confirmed. Returns why another's was not."""
        targets = {each.routing_key for each in publications.values()}
        with self._consumer.stuck.guarding(publisher.connection, targets):
            refusals = await publisher.publish(list(publications.values()))
        if copied := [d for d, why in zip(publications, refusals, strict=True) if not why]:
            with suppress(TransportError):  # the connection is gone, and they are reported lost
                if self._consumer.in_transit:  # or the acks would let more of those come
                    await self._consumer.subscriptions.end_pulls()
                await self._consumer.ack(copied)
        return first_refusal(refusals)
