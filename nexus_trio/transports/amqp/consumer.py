"""The deliveries of one connection: how many the broker may send, and acking them.

A consumer's prefetch is fixed when it starts, and quorum queues have no limit for a whole channel.
So the prefetch follows the receiver's window by cancelling the consumer and starting another.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import attrs
from pamqp.commands import Basic

from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from .buffer import MEMORY_BYTES, PrefetchBuffer
from .line import Line, spawn
from .messages import STANDS_FOR, Content, Progress, read, with_routing_key
from .retry_queues import RetryQueues
from .settings import Settings

MAX_PREFETCH = 2**16 - 1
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
    #: When it came, and when the broker's `consumer_timeout` last began for it.
    arrived: float
    since: float
    #: Whose credit it uses. A stand-in from the holding queue uses nobody's.
    subscription: Subscription | None
    #: What its stand-in carries, or what it came with if that has a wait.
    recorded: Progress | None = None
    #: The broker has read our last word on it.
    settled: bool = False
    swapped: bool = False


class Consumer:
    def __init__(
        self,
        settings: Settings,
        retries: Mapping[str, RetryQueues],
        on_recall: Callable[[], None],
        *,
        after_outage: bool,
    ) -> None:
        self.settings = settings
        self.retries = retries
        self._queues = settings.consumed
        # A broker that crashed marks its whole backlog as redelivered, and each suspect costs a
        # copy and a crash. This process outlived the outage, so it trusts each queue up to its
        # first fresh message. If one of those does kill it, the next process suspects them all.
        self._trusted = set(self._queues if after_outage else ())
        self._on_recall = on_recall
        self.line = Line(settings, self._hear, self._recall)
        self.name = secrets.token_hex(5)
        #: By delivery tag, oldest first. The buffer's deliveries are here too, and `None` is a
        #: stand-in that is not adopted yet.
        self.unacked: dict[int, Delivery | None] = {}
        self.buffer = PrefetchBuffer()
        # The broker was still keeping this connection at that time, by both clocks.
        self._confirmed_at = time.monotonic(), time.time()
        #: The broker has cancelled a subscription, most likely because its queue is deleted.
        self.interrupted = False
        self.on_stand_in: Callable[[str, int], None] = lambda id, tag: None
        self._active: dict[str, Subscription] = {}  # by queue
        self._started = 0
        self._prefetch = 0
        self._largest = 0  # until the first message has come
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

    @property
    def paused(self) -> bool:
        return not self._active

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        self._max_bytes = min(max_bytes, MEMORY_BYTES)
        fitting = self._max_bytes // self._largest if self._largest else 1
        wanted = max(1, min(limit, fitting, MAX_PREFETCH))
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
        try:
            batch = self.buffer.take(limit, max_bytes)
        except OSError as error:
            raise self._unreadable(error) from None
        for delivery in batch:
            if delivery.delay:
                delivery.delay = delivery.receipt.recorded.delay = delivery.receipt.recorded.wait
        return batch

    async def wait(self, timeout: float) -> None:
        if self.line.alive and self._active and not self.buffer and not self.interrupted:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()

    def forget_sizes(self) -> None:
        """Little by little, or one huge message would keep the prefetch small for good."""
        self._largest -= self._largest // 8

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
        # aiormq wants a callback, though the frame splitter keeps every message from it.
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
            self._pausing = spawn(self.pause())

    async def pause(self) -> None:
        """Take no more until a fetch finds the buffer empty."""

        async def cancel() -> None:
            async with self.subscribing:
                await self._cancel(self._queues)
            self._news.set()

        await asyncio.shield(spawn(cancel()))

    async def stop(self) -> None:
        """Afterwards nothing more arrives."""
        self._closing = True
        await self.pause()
        await self.barrier()

    async def _cancel(self, queues: Iterable[str]) -> None:
        for queue in queues:
            if active := self._active.pop(queue, None):
                await self.line.ask(self.line.channel.basic_cancel(active.tag))

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return to the buffer those that could not be handed back."""
        if held := list(filter(self.holds, deliveries)):
            self.buffer.put_back(held)
            self._news.set()

    # Settling

    def holds(self, delivery: Delivery) -> bool:
        return self.unacked.get(delivery.receipt.tag) is delivery

    def held_since(self, moment: float) -> list[Delivery]:
        """In the order that they came, which a swap does not change."""
        held = [d for d in self.unacked.values() if d and d.receipt.since <= moment]
        return sorted(held, key=lambda d: d.receipt.arrived)

    def content_of(self, delivery: Delivery) -> Content:
        try:
            return self.buffer.content_of(delivery)
        except OSError as error:
            raise self._unreadable(error) from None

    def adopt(self, delivery: Delivery, tag: int) -> int:
        """Hold `delivery` by its stand-in from now on. Returns the old tag, to be acked."""
        receipt: Receipt = delivery.receipt
        old, receipt.tag, receipt.since = receipt.tag, tag, time.monotonic()
        receipt.swapped = True
        self.unacked[old], self.unacked[tag] = None, delivery
        if receipt.subscription:
            receipt.subscription.unacked -= 1
            receipt.subscription = None
        return old

    async def ack(self, deliveries: Iterable[Delivery]) -> None:
        receipts = [delivery.receipt for delivery in deliveries if self.holds(delivery)]
        self.ack_tags({receipt.tag for receipt in receipts})
        await self.barrier()
        for receipt in receipts:
            receipt.settled = True

    def ack_tags(self, tags: set[int]) -> None:
        """One frame covers all that are older than the oldest which stays.

        The others go oldest first, as the broker searches for each from its oldest unacked one.
        """
        for tag in tags:
            self._forget(tag)
        stays = next(iter(self.unacked), 2**64)
        frames = [Basic.Ack(tag) for tag in sorted(tags) if tag > stays]
        if prefix := max((tag for tag in tags if tag < stays), default=0):
            frames.insert(0, Basic.Ack(prefix, multiple=True))
        self.line.send(frames)

    def requeue(self, deliveries: Iterable[Delivery]) -> None:
        """Hand back the originals. They return as suspects, with the count that they came with."""
        for delivery in deliveries:
            if self.holds(delivery) and not delivery.receipt.swapped:
                self._forget(delivery.receipt.tag)
                self.line.send([Basic.Reject(delivery.receipt.tag, requeue=True)])
                delivery.receipt.settled = True

    def _forget(self, tag: int) -> None:
        self._dry = False
        if delivery := self.unacked.pop(tag, None):
            self.buffer.forget(delivery)
            if delivery.receipt.subscription:
                delivery.receipt.subscription.unacked -= 1

    async def barrier(self, seconds: float | None = None) -> None:
        """An ack has no answer, but a channel works in order: any later answer will do."""
        asked_at = time.monotonic(), time.time()
        await self.line.ask(self.line.channel.basic_qos(prefetch_count=self._prefetch), seconds)
        self._confirmed_at = max(self._confirmed_at, asked_at)

    @property
    def unconfirmed_for(self) -> float:
        """The monotonic clock stands still while the machine sleeps, so the other counts too."""
        return max(time.monotonic() - self._confirmed_at[0], time.time() - self._confirmed_at[1])

    def _unreadable(self, error: OSError) -> TransportError:
        reason = f"the file of prefetched messages cannot be read: {error}"
        self.line.end(reason)
        return self.line.error(reason)

    # What the broker says

    def _hear(self, method: int, arguments: bytes, content: Content) -> None:
        if not self.line.alive:
            return
        at = 1 + arguments[0]
        consumer_tag, tag = arguments[1:at].decode(), int.from_bytes(arguments[at : at + 8])
        redelivered = arguments[at + 8] & 1
        if consumer_tag.startswith(HOLDING_TAG):
            ticket = str(read("", content)[1].get(STANDS_FOR))
            if not ticket.startswith(self.name):  # the queue's last user left it, so send it home
                self.line.send([Basic.Reject(tag, requeue=False)])
            elif redelivered:
                self.line.end("the holding queue took its messages back")
            else:
                self.unacked[tag] = None
                self.on_stand_in(ticket, tag)
            return
        queue = self._queues[int(consumer_tag.partition(".")[0])]
        content, waited = self.retries[queue].unwrap(content)
        exchange_size = arguments[at + 9]
        if exchange_size and (routing_key := arguments[at + 11 + exchange_size :]):
            content = with_routing_key(content, routing_key)
        delivery, _ = read(f"{self.name}-{tag}", content, waited)
        active = self._active.get(queue)
        if active is not None and active.tag == consumer_tag:
            active.unacked += 1
        else:
            active = None
        if not redelivered:
            self._trusted.discard(queue)
        elif queue not in self._trusted:
            delivery.suspect = True
        now = time.monotonic()
        delivery.receipt = Receipt(self, queue, content, tag, now, now, active)
        if delivery.delay:
            delivery.receipt.recorded = Progress.of(delivery)
        self.unacked[tag] = delivery
        self.buffer.add(delivery)
        self._largest = max(self._largest, delivery.size)
        if self.buffer.size > self._max_bytes:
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
        for delivery in filter(None, self.unacked.values()):
            delivery.recalled = True
        self.unacked.clear()
        self.buffer.clear()
        self._news.set()
        self._on_recall()
