"""Which prefetched messages a worker that has turned slow should give to the others."""

import time

from ...messenger.envelope import Delivery
from . import topology
from .consumer import Consumer

#: What has been in the buffer for so many seconds is more than this worker can use.
_SURPLUS_SECONDS = 2


class Surplus:
    """A copy joins the end of its queue, so messages with a key stay.

    A handler may find a key in any other message, and a worker that is alone owes it that order.
    So those stay too, until another worker is there to take them.
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._ready: dict[str, int] = {}  # each queue's count at the last look of this pause

    async def find(self) -> list[Delivery]:
        """Pause the consumer once its buffer is old. A later call names what to hand back."""
        consumer, buffer = self._consumer, self._consumer.buffer
        oldest = next(iter(buffer), None)
        is_old = oldest and time.monotonic() >= oldest.receipt.arrived + _SURPLUS_SECONDS
        if not (is_old and consumer.paused):
            self._ready.clear()
            if is_old:
                await consumer.pause()
            return []
        queues = {d.receipt.queue for d in buffer if d.key is None}
        shared = {queue for queue in queues if await self._is_shared(queue)}
        return [d for d in buffer if d.key is None and d.receipt.queue in shared]

    async def _is_shared(self, queue: str) -> bool:
        consumer = self._consumer
        if (found := await topology.find_queue(consumer.connection, queue)) is None:
            return False
        others, ready = found.consumer_count or 0, found.message_count or 0
        before, self._ready[queue] = self._ready.get(queue, 0), ready
        if consumer.own[queue].is_quorum:
            # It counts a cancelled subscription for as long as that has messages.
            receipts = (d.receipt for d in consumer.unacked.values() if d)
            others -= sum(s.source == queue for s in {r.subscription for r in receipts} if s)
        # The count may be of workers that have paused too. But an empty queue keeps the order
        # anyway, and one that shrinks has a worker that takes messages.
        return others > 0 and (not ready or ready < before)
