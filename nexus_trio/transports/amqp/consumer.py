"""The deliveries of one connection: how many the broker may send, and acking them.

A consumer's prefetch is fixed when it starts, and quorum queues have no limit for a whole channel.
So the prefetch follows the receiver's window by cancelling the consumer and starting another.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import attrs
from pamqp.commands import Basic

from ...messenger.envelope import Delivery
from .line import Line, spawn
from .messages import STANDS_FOR, Content, read
from .settings import Settings

_MAX_PREFETCH = 2**16 - 1
HOLDING_TAG = "holding"


@attrs.define(eq=False)
class Subscription:
    tag: str
    queue: str
    prefetch: int
    unacked: int = 0


@attrs.define(eq=False)
class Receipt:
    consumer: "Consumer"
    queue: str
    content: Content
    tag: int
    since: float
    #: Whose credit it uses. A stand-in from the holding queue uses nobody's.
    subscription: Subscription | None
    #: The attempts that its stand-in carries.
    recorded: int = 0
    #: The broker has read our last word on it.
    settled: bool = False


class Consumer:
    def __init__(
        self, settings: Settings, on_recall: Callable[[], None], *, after_outage: bool
    ) -> None:
        self._queues = settings.consumed
        # A broker that crashed marks its whole backlog as redelivered, and suspects run one at a
        # time. This process outlived the outage, so it trusts each queue up to its first fresh
        # message. If one of those does kill it, the next process suspects them all.
        self._trusted = set(self._queues if after_outage else ())
        self._on_recall = on_recall
        self.line = Line(settings, self._hear, self._recall)
        self.name = secrets.token_hex(5)
        #: By delivery tag, oldest first. The buffer's deliveries are here too.
        self.unacked: dict[int, Delivery] = {}
        self.buffer: deque[Delivery] = deque()
        #: The broker has cancelled a subscription, most likely because its queue is deleted.
        self.interrupted = False
        self.on_stand_in: Callable[[str, int], None] = lambda id, tag: None
        self.strays: set[int] = set()  # tags of stand-ins that are not adopted yet
        self._active: dict[str, Subscription] = {}  # by queue
        self._started = 0
        self._prefetch = 0
        self._buffered_bytes = self._largest = 0
        self._max_bytes = 0
        self._dry = False
        self._closing = False
        self._pausing: asyncio.Future[None] | None = None
        self._news = asyncio.Event()
        self.subscribing = asyncio.Lock()

    async def open(self) -> None:
        await self.line.open()
        self.line.channel.on_consumer_cancel_callbacks.add(self._cancelled)

    # Fetching

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        self._max_bytes = max_bytes
        wanted = max(1, min(limit, max_bytes // (self._largest or 1), _MAX_PREFETCH))
        if not self.buffer:
            if stale := [queue for queue in self._queues if not self._suits(queue, wanted)]:
                await asyncio.shield(spawn(self._subscribe(stale, wanted)))
            if not self.buffer and not self._dry:
                await self._catch_up()
        elif len(self.buffer) > 2 * wanted * len(self._queues) + 2:
            self._pause_soon()
        elif self._active and (idle := [q for q in self._queues if q not in self._active]):
            # A busy queue may never let the buffer run empty, and must not starve the others.
            await asyncio.shield(spawn(self._subscribe(idle, wanted)))
        # No await from here on, so a cancelled call takes nothing.
        batch: list[Delivery] = []
        size = 0
        while self.buffer and len(batch) < limit and size < max_bytes:
            batch.append(delivery := self.buffer.popleft())
            size += len(delivery.body or b"")
        self._buffered_bytes -= size
        return batch

    async def wait(self, timeout: float) -> None:
        if self.line.alive and not self.buffer and not self.interrupted:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()

    def forget_sizes(self) -> None:
        """Little by little, or one huge message would keep the prefetch small for good."""
        self._largest = self._largest * 7 // 8

    def _suits(self, queue: str, wanted: int) -> bool:
        if (active := self._active.get(queue)) is None:
            return False
        return wanted / 2 <= active.prefetch - active.unacked <= 2 * wanted

    async def _subscribe(self, queues: list[str], prefetch: int) -> None:
        async with self.subscribing:
            await self._cancel(queues)
            if self._closing or (self.buffer and not self._active):
                return
            await self.set_prefetch(prefetch)
            for queue in queues:
                self._started += 1
                tag = f"{self._queues.index(queue)}.{self._started}"
                self._active[queue] = Subscription(tag, queue, prefetch)
                await self.consume(queue, tag)
            self._dry = False

    async def set_prefetch(self, count: int) -> None:
        self._prefetch = count
        await self.barrier()

    async def consume(self, queue: str, tag: str) -> None:
        # aiormq wants a callback, though the sieve keeps every message from it.
        await self.line.ask(self.line.channel.basic_consume(queue, id, consumer_tag=tag))

    async def _catch_up(self) -> None:
        """Let what the queues have for us arrive, so that an empty fetch means empty queues."""
        for queue in list(self._active):
            await self.line.ask(self.line.channel.queue_declare(queue, passive=True))
        if not self.buffer:
            await self.barrier()
        self._dry = not self.buffer

    def _pause_soon(self) -> None:
        if self._active and (self._pausing is None or self._pausing.done()):
            self._pausing = spawn(self._pause())

    async def _pause(self) -> None:
        async with self.subscribing:
            await self._cancel(self._queues)

    async def stop(self) -> None:
        """Afterwards nothing more arrives."""
        self._closing = True
        await self._pause()
        await self.barrier()

    async def _cancel(self, queues: Iterable[str]) -> None:
        for queue in queues:
            if active := self._active.pop(queue, None):
                await self.line.ask(self.line.channel.basic_cancel(active.tag))

    # Settling

    def holds(self, delivery: Delivery) -> bool:
        return self.unacked.get(delivery.receipt.tag) is delivery

    async def ack(self, deliveries: Iterable[Delivery]) -> None:
        receipts = [delivery.receipt for delivery in deliveries if self.holds(delivery)]
        self.ack_tags({receipt.tag for receipt in receipts})
        await self.barrier()
        for receipt in receipts:
            receipt.settled = True

    def ack_tags(self, tags: set[int]) -> None:
        """One frame covers all that are older than the oldest which stays."""
        for tag in tags:
            self.forget(tag)
        stays = min(next(iter(self.unacked), 2**64), min(self.strays, default=2**64))
        frames = [Basic.Ack(tag) for tag in tags if tag > stays]
        if prefix := max((tag for tag in tags if tag < stays), default=0):
            frames.append(Basic.Ack(prefix, multiple=True))
        self.line.send(frames)

    def requeue(self, deliveries: Iterable[Delivery]) -> None:
        """Hand back the originals. They return as suspects, with the count that they came with."""
        for delivery in deliveries:
            if self.holds(delivery):
                self.forget(delivery.receipt.tag)
                self.line.send([Basic.Reject(delivery.receipt.tag, requeue=True)])
                delivery.receipt.settled = True

    def forget(self, tag: int) -> None:
        self._dry = False
        if (delivery := self.unacked.pop(tag, None)) and delivery.receipt.subscription:
            delivery.receipt.subscription.unacked -= 1

    async def barrier(self) -> None:
        """An ack has no answer, but a channel works in order: any later answer will do."""
        await self.line.ask(self.line.channel.basic_qos(prefetch_count=self._prefetch))

    # What the broker says

    def _hear(self, method: int, arguments: bytes, content: Content) -> None:
        if not self.line.alive:
            return
        at = 1 + arguments[0]
        consumer_tag, tag = arguments[1:at].decode(), int.from_bytes(arguments[at : at + 8])
        delivery, ours = read(f"{self.name}-{tag}", content)
        if consumer_tag.startswith(HOLDING_TAG):
            self.strays.add(tag)
            self.on_stand_in(str(ours.get(STANDS_FOR)), tag)
            return
        queue = self._queues[int(consumer_tag.partition(".")[0])]
        active = self._active.get(queue)
        if active is not None and active.tag == consumer_tag:
            active.unacked += 1
        else:
            active = None
        redelivered = arguments[at + 8] & 1
        if not redelivered:
            self._trusted.discard(queue)
        elif queue not in self._trusted:
            delivery.suspect = True
        delivery.receipt = Receipt(self, queue, content, tag, time.monotonic(), active)
        self.unacked[tag] = delivery
        self.buffer.append(delivery)
        self._buffered_bytes += len(content.body)
        self._largest = max(self._largest, len(content.body))
        if self._buffered_bytes > self._max_bytes:
            self._pause_soon()
        self._dry = False
        self._news.set()

    def _cancelled(self, frame: Basic.Cancel) -> None:
        if str(frame.consumer_tag).startswith(HOLDING_TAG):
            self.line.end("the holding queue was deleted")
        self._active = {q: s for q, s in self._active.items() if s.tag != frame.consumer_tag}
        self.interrupted = True
        self._news.set()

    def _recall(self) -> None:
        for delivery in self.unacked.values():
            delivery.recalled = True
        self.unacked.clear()
        self.buffer.clear()
        self._news.set()
        self._on_recall()
