"""Changing a message that stays ours, which AMQP has no method for.

The delivery is swapped for a copy, its stand-in, which we hold unacked in a queue of our own. If
this process dies, the next worker that looks moves the stand-in home, with its counts and its due
time. A swap also starts the broker's `consumer_timeout` and its count of deliveries afresh.

Holding queues are numbered, and pass from one process to the next. They never expire, since a
broker that was down for long enough would delete them with the stand-ins inside.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

from ...messenger.envelope import Delivery
from . import topology
from .connection import RefusedError, shielded
from .consumer import Consumer
from .messages import Progress, Publication, stand_in
from .methods import DeleteQueue
from .own_queues import OwnQueues
from .pool import ConnectionPool
from .publisher import Publisher
from .subscriptions import MAX_PREFETCH, Purpose

_COUNT_TRIES = 20
_COUNT_PAUSE_SECONDS = 0.1


class HoldingQueues:
    def __init__(self, consumer: Consumer, pool: ConnectionPool) -> None:
        self._consumer = consumer
        self._for_queries = pool.for_queries
        self._names: dict[str, str] = {}  # of our holding queues, by work queue
        #: Those that we still hold, but left because they were stuck. Each has its work queue.
        self._set_aside: dict[str, str] = {}
        self._claiming = asyncio.Lock()
        self._subscriptions = Counter[str]()  # by work queue too
        self._awaited: dict[str, asyncio.Future[int]] = {}  # delivery tags, by ticket
        self._swaps = itertools.count()
        consumer.on_stand_in = self._arrived

    async def set_up(self, deliveries: Iterable[Delivery]) -> None:
        """Claim the queues that a swap of these needs. A cancellation leaves none half claimed."""

        async def claim() -> None:
            async with self._claiming:
                for queue in queues - self._names.keys():
                    self._names[queue] = await self._claim(self._consumer.own[queue])
                    self._subscriptions[queue] = 1

        if queues := {d.receipt.queue for d in deliveries} - self._names.keys():
            await shielded(claim())

    async def swap(self, publisher: Publisher, records: Mapping[Delivery, Progress]) -> None:
        """One call at a time. A delivery may be acked meanwhile."""
        await self.set_up(records)
        consumer, number = self._consumer, next(self._swaps)
        names = {q: await self._queue_for(q) for q in {d.receipt.queue for d in records}}
        tickets = {d: f"{d.id}.{number}" for d in records if consumer.holds(d)}
        publications = []
        for d, ticket in tickets.items():
            content = stand_in(consumer.content_of(d), str(d.id), records[d], ticket)
            publications.append(Publication("", names[d.receipt.queue], content))
        self._awaited = {ticket: asyncio.Future() for ticket in tickets.values()}
        spent = set()
        try:
            with consumer.stuck.guarding(publisher.connection, names.values()):
                refusals = await publisher.publish(publications)
            copied = [d for d, refusal in zip(tickets, refusals, strict=True) if not refusal]
            await self._wait_for_stand_ins({d: self._awaited[tickets[d]] for d in copied})
            await consumer.subscriptions.wait_to_ack()
            for delivery in filter(consumer.holds, copied):
                spent.add(consumer.adopt(delivery, self._awaited.pop(tickets[delivery]).result()))
                delivery.receipt.recorded = records[delivery]
        finally:
            stuck = {name: queue for queue, name in self._names.items() if name in consumer.stuck}
            self._set_aside |= stuck
            self._leave(stuck.values())
            unused, self._awaited = self._awaited.values(), {}
            if consumer.connection.alive:
                consumer.ack_tags(spent | {tag.result() for tag in unused if tag.done()})
        await consumer.barrier()
        publisher.raise_first(refusals)

    async def _wait_for_stand_ins(self, tags: Mapping[Delivery, asyncio.Future[int]]) -> None:
        """For as long as they keep coming. Other messages say nothing of the holding queue."""
        connection, missing = self._consumer.connection, list(tags)
        arrived = asyncio.gather(*tags.values())
        while missing:
            await connection.wait_once(arrived)
            if not arrived.done():  # some may be behind large messages
                await self._consumer.barrier(connection.liveness_timeout)
            before, missing = missing, [d for d in missing if not tags[d].done()]
            if missing == before:  # another client takes them, so the connection can stay
                self._leave({d.receipt.queue for d in missing})
                raise connection.error("a stand-in did not arrive")

    def _leave(self, queues: Iterable[str]) -> None:
        """Give up these work queues' holding queues, so that the next swap claims new ones."""
        for queue in queues:
            del self._names[queue], self._subscriptions[queue]

    def _arrived(self, ticket: str, tag: int) -> None:
        if (awaited := self._awaited.get(ticket)) is not None and not awaited.done():
            awaited.set_result(tag)
        else:  # its swap has failed, so the original is still the message
            self._consumer.ack_tags({tag})

    async def _queue_for(self, queue: str) -> str:
        consumer = self._consumer
        # A stand-in for which we have no credit would expire, and to this queue 0 means 2,000.
        while self._subscriptions[queue] * MAX_PREFETCH <= len(consumer.unacked):
            self._subscriptions[queue] += 1
            async with consumer.subscriptions.changing:
                name = self._names[queue]
                await consumer.subscriptions.start(Purpose.HOLD, name, queue, MAX_PREFETCH)
        return self._names[queue]

    async def _claim(self, own: OwnQueues) -> str:
        """The first holding queue that is free. It is ours until the connection ends."""
        for name, queue in self._set_aside.items():
            if queue == own.queue and name not in self._consumer.stuck:
                del self._set_aside[name]
                return name
        connection, numbers = await self._for_queries(), itertools.count()
        while True:
            try:
                name = await own.holding(connection, next(numbers))
                found = await topology.find_queue(connection, name)
                if found is not None and not found.consumer_count and await self._take(own, name):
                    return name
            except RefusedError as error:
                if not error.says("NOT_FOUND"):  # its node is down
                    raise

    async def _take(self, own: OwnQueues, name: str) -> bool:
        """Subscribe to it, unless it turns out to have an owner.

        A quorum queue cannot be exclusive, so an empty classic one is its lock. But a cluster in
        trouble may delete a living owner's lock, and count a queue's consumers as none. So we first
        subscribe at a low priority, which takes nothing from an owner. A true count includes us.
        """
        connection, subscriptions = self._consumer.connection, self._consumer.subscriptions
        lock = f"{name}.lock"
        if name in self._consumer.stuck or not await topology.lock(connection, lock):
            return False
        await own.wait_saved(await self._for_queries(), name)
        async with subscriptions.changing:
            with self._consumer.stuck.guarding(connection, [name]):
                probe = await subscriptions.start(Purpose.MOVE, name, own.queue, 1)
            try:
                if is_free := await self._count_consumers(name) == 1:
                    await subscriptions.start(Purpose.HOLD, name, own.queue, MAX_PREFETCH)
            finally:
                await subscriptions.cancel(probe)
        if not is_free:
            await connection.request(DeleteQueue(0, lock))
        return is_free

    async def _count_consumers(self, name: str) -> int:
        """Of a queue that we consume. The broker says 0 if the queue is slow to answer."""
        connection = self._consumer.connection
        for _ in range(_COUNT_TRIES):
            found = await topology.find_queue(connection, name)
            if found is not None and found.consumer_count:
                return found.consumer_count
            await asyncio.sleep(_COUNT_PAUSE_SECONDS)
        raise connection.error(f"the queue {name!r} does not answer")
