"""Changing a message that stays ours, which AMQP has no method for.

The delivery is swapped for a copy, its stand-in, which we hold unacked in a queue of our own. If
this process dies, the stand-in expires there at once and is dead-lettered to the queue that the
message came from, with its count. A swap also starts the broker's `consumer_timeout` afresh.
"""

import asyncio
import itertools
import time
from collections.abc import Mapping

from ...messenger.envelope import Delivery
from .consumer import HOLDING_TAG, Consumer
from .messages import Draft, stand_in
from .publisher import Publisher

# A queue passes 200 messages to a channel without waiting, so no stand-in lingers and expires.
_AT_ONCE = 100
_TTL_MS = 200
_UNUSED_MS = 600_000


class Holding:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._queues: dict[str, str] = {}  # by the queue that each serves
        self._awaited: dict[str, asyncio.Future[int]] = {}  # delivery tags, by message id
        consumer.on_stand_in = self._arrived

    async def swap(self, publisher: Publisher, attempts: Mapping[Delivery, int]) -> None:
        remaining = iter(attempts.items())
        while chunk := dict(itertools.islice(remaining, _AT_ONCE)):
            await self._swap(publisher, chunk)

    async def _swap(self, publisher: Publisher, attempts: Mapping[Delivery, int]) -> None:
        consumer, drafts = self._consumer, {}
        for delivery, count in attempts.items():
            receipt = delivery.receipt
            content = stand_in(receipt.content, str(delivery.id), count, receipt.queue)
            if consumer.holds(delivery):
                drafts[delivery] = Draft("", await self._queue_for(receipt.queue), content)
        self._awaited = {str(delivery.id): asyncio.Future() for delivery in drafts}
        try:
            refusals = await publisher.publish(list(drafts.values()))
            copied = [d for d, refusal in zip(drafts, refusals, strict=True) if not refusal]
            arrivals = asyncio.gather(*(self._awaited[str(delivery.id)] for delivery in copied))
            tags = dict(zip(copied, await consumer.line.ask(arrivals), strict=True))
        except BaseException:
            # Stand-ins may be about that nobody would ever settle.
            consumer.line.end("a message could not be swapped for its stand-in")
            raise
        spent = set()
        for delivery in sorted(tags, key=tags.__getitem__):
            receipt, tag = delivery.receipt, tags[delivery]
            consumer.strays.discard(tag)
            if not consumer.holds(delivery):  # it was acked meanwhile
                spent.add(tag)
                continue
            spent.add(receipt.tag)
            consumer.forget(receipt.tag)
            receipt.tag, receipt.since, receipt.subscription = tag, time.monotonic(), None
            receipt.recorded = attempts[delivery]
            consumer.unacked[tag] = delivery
        # Newer deliveries may have overtaken, and acking counts on the order.
        consumer.unacked = dict(sorted(consumer.unacked.items()))
        consumer.ack_tags(spent)
        await consumer.barrier()
        if refusal := next(filter(None, refusals), None):
            raise publisher.line.error(refusal)

    def _arrived(self, id: str, tag: int) -> None:
        if (awaited := self._awaited.get(id)) is not None and not awaited.done():
            awaited.set_result(tag)

    async def _queue_for(self, queue: str) -> str:
        consumer, line = self._consumer, self._consumer.line
        if queue not in self._queues:
            name = f"{queue}.held.{consumer.name}"
            arguments = {
                "x-queue-type": "classic",
                "x-message-ttl": _TTL_MS,
                "x-expires": _UNUSED_MS,
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": queue,
            }
            await line.ask(line.channel.queue_declare(name, durable=True, arguments=arguments))
            async with consumer.subscribing:
                await consumer.set_prefetch(0)
                await consumer.consume(name, f"{HOLDING_TAG}.{len(self._queues)}")
            self._queues[queue] = name
        return self._queues[queue]

    async def remove(self) -> None:
        """Delete our queues, unless a stand-in still needs them to find its way home."""
        consumer, line = self._consumer, self._consumer.line
        if not consumer.unacked and not consumer.strays:
            for number, name in enumerate(self._queues.values()):
                await line.ask(line.channel.basic_cancel(f"{HOLDING_TAG}.{number}"))
                await line.ask(line.channel.queue_delete(name, if_empty=True))
