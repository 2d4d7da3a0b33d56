"""Sending again what a quorum queue may never give back.

Before RabbitMQ 4.3, a queue overlooks a cancelled consumer's messages when that consumer's node of
a cluster dies. They stay unacked, and in no count, until the queue next elects a leader. A worker
soon swaps such messages for stand-ins, but its node can die first. So it sends copies of them once
it has connected again. If only the connection was lost, they are handled twice.
"""

import asyncio
from collections import deque
from collections.abc import Mapping

from ..._util.slices import slices
from ...messenger.envelope import Delivery
from . import messages
from .buffer import MEMORY_BYTES
from .connection import shielded
from .content_file import ContentFile, Place
from .messages import Content, Progress, Publication
from .own_queues import OwnQueues
from .pool import ConnectionPool, Use
from .publisher import COPY_BYTES, COPY_MESSAGES
from .stuck import StuckQueues


class Resender:
    """The copies that are still to be sent. They go by a wait queue, which is never full."""

    def __init__(
        self, own: Mapping[str, OwnQueues], stuck: StuckQueues, pool: ConnectionPool
    ) -> None:
        self._own = own
        self._stuck = stuck
        self._pool = pool
        self._file = ContentFile(MEMORY_BYTES)
        self._copies = deque[tuple[OwnQueues, float, Place]]()  # each with its wait
        self._sending = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._copies)

    def add(self, delivery: Delivery, content: Content) -> None:
        progress = Progress.stored(delivery)
        copy = messages.deferred(content, str(delivery.id), progress)
        own = self._own[delivery.receipt.queue]
        self._copies.append((own, progress.wait, self._file.write(copy)))

    async def send(self) -> None:
        """A cancellation does not end it, or the next call would send a chunk twice."""
        if self._copies:
            await shielded(self._send())

    async def _send(self) -> None:
        async with self._sending:
            while publications := self._read_chunk():
                connection = await self._pool.for_queries()
                targets = {each.routing_key for each in publications}
                for own in self._own.values():
                    for name in own.waits.keys() & targets:
                        await own.wait_saved(connection, name)
                publisher = await self._pool.get(Use.COPIES)
                with self._stuck.guarding(publisher.connection, targets):
                    refusals = await publisher.publish(publications)
                tried = [self._copies.popleft() for _ in publications]
                self._copies.extend(each for each, why in zip(tried, refusals, strict=True) if why)
                publisher.raise_first(refusals)
            self.close()

    def _read_chunk(self) -> list[Publication]:
        chunks = slices(list(self._copies), lambda each: each[2].size, COPY_BYTES, COPY_MESSAGES)
        first, _ = next(chunks, ((), 0))
        return [
            Publication("", own.wait_queue(wait, self._stuck), self._file.read(place))
            for own, wait, place in first
        ]

    def close(self) -> None:
        self._copies.clear()
        self._file.clear()
