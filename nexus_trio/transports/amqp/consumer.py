"""The deliveries of one connection: how many the broker may send, and acking them."""

import asyncio
import secrets
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import attrs
from pamqp.commands import Basic

from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from . import messages, quorum, topology
from .buffer import MEMORY_BYTES, PrefetchBuffer
from .connection import Connection, shielded, spawn
from .delays import DelayQueues
from .frames import short_text
from .messages import STANDS_FOR, Content, Progress, read
from .own_queues import OwnQueues
from .resender import Resender
from .settings import Settings
from .stuck import StuckQueues
from .subscriptions import MAX_PREFETCH, Purpose, Subscription, Subscriptions

logger = Logger("nexus_trio.transports")

_DELIVERY = struct.Struct(">Q?B")  # its tag, whether it came before, and its exchange's length
#: An idle worker still fetches this often, since only a fetch shrinks the prefetch that a burst
#: has left, and shows the receiver that a backlog is gone.
_IDLE_SECONDS = 1
#: A message is renewed at half of `consumer_timeout`, and the broker's clock starts before ours.
_OVERDUE_SHARE = 3 / 4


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
    #: If it came from a wait queue before it was due: when its stay there would have ended.
    stay_ends: float | None = None


class Consumer:
    def __init__(
        self,
        settings: Settings,
        own: Mapping[str, OwnQueues],
        stuck: StuckQueues,
        delays: DelayQueues,
        resender: Resender,
        on_recall: Callable[[], None],
        *,
        after_outage: bool,
    ) -> None:
        self.own = own
        self.stuck = stuck
        self._queues = settings.consumed
        self._timeout = settings.consumer_timeout
        self._quorum = {queue for queue in own if own[queue].is_quorum}
        self._our_names = (*(each.prefix for each in own.values()), *delays.names)
        # A broker that crashed marks its whole backlog as redelivered, and each suspect costs a
        # copy and a crash. This process outlived the outage, so it trusts each queue up to its
        # first fresh message. If one of those does kill it, the next process suspects them all.
        self._trusted = set(self._queues if after_outage else ())
        self._resender = resender
        self._on_recall = on_recall
        self.connection = Connection(settings, self._on_method, self._recall)
        self.subscriptions = Subscriptions(self.connection, settings, self._quorum)
        self.barrier = self.subscriptions.barrier
        self._active = self.subscriptions.active
        self.name = secrets.token_hex(5)
        #: By delivery tag, oldest first. The buffers' deliveries are here too, and `None` is a
        #: stand-in that is not adopted yet.
        self.unacked: dict[int, Delivery | None] = {}
        self.buffer = PrefetchBuffer()
        #: What came from our own queues, and is to be moved on.
        self.in_transit = PrefetchBuffer()
        #: What a quorum queue has delivered before, and so counts towards its delivery limit.
        self.returned: list[Delivery] = []
        #: The quorum queues whose latest message was such a one.
        self.returning: set[str] = set()
        #: The broker has cancelled a subscription, most likely because its queue is deleted.
        self.interrupted = False
        self.on_stand_in: Callable[[str, int], None] = lambda id, tag: None
        self._largest = 0  # until the first message has come
        self._max_bytes = 0
        self._acked_at = 0.0
        self._is_drained = False
        self._closing = False
        self._pausing: asyncio.Future[None] | None = None
        self._changed = asyncio.Event()

    # Fetching

    @property
    def paused(self) -> bool:
        return not self._active

    async def fill(self, limit: int, max_bytes: int) -> None:
        """Have the prefetch suit a fetch of this size. If there is a message, it is then here."""
        self._max_bytes = min(max_bytes, MEMORY_BYTES)
        fitting = self._max_bytes // self._largest if self._largest else 1
        wanted = max(1, min(limit, fitting, MAX_PREFETCH))
        if not self.buffer:
            if stale := [queue for queue in self._queues if not self._suits(queue, wanted)]:
                await shielded(self._subscribe(stale, wanted))
            if not self.buffer and not self._is_drained:
                await self._catch_up()
        elif len(self.buffer) > 2 * wanted * len(self._queues) + 2:
            # A quorum queue's consumer is paused only when its messages grow old or large.
            self._pause_soon([queue for queue in self._queues if queue not in self._quorum])
        elif self._active and (idle := [q for q in self._queues if q not in self._active]):
            # A busy queue may never let the buffer run empty, and must not starve the others.
            await shielded(self._subscribe(idle, wanted))

    def take(self, limit: int, max_bytes: int) -> list[Delivery]:
        try:
            batch = self.buffer.take(limit, max_bytes)
        except OSError as error:
            raise self._unreadable(error) from None
        for delivery in batch:
            if delivery.delay:
                delivery.delay = delivery.receipt.recorded.delay = delivery.receipt.recorded.wait
        return batch

    async def wait(self, timeout: float) -> None:
        """A short `timeout` counts only while a queue cannot send, which a fetch mends."""
        if self.connection.alive and self._active and not self.buffer and not self.interrupted:
            self._changed.clear()
            if self._hears_all_queues():
                timeout = max(timeout, _IDLE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()

    def _hears_all_queues(self) -> bool:
        return all(each and each.credit > 0 for each in map(self._active.get, self._queues))

    def forget_sizes(self) -> None:
        """Little by little, or one huge message would keep the prefetch small for good."""
        self._largest -= self._largest // 8

    def _suits(self, queue: str, wanted: int) -> bool:
        if (active := self._active.get(queue)) is None:
            return False
        slack = active.unacked if queue in self._quorum else 0
        return wanted / 2 <= active.credit <= 2 * wanted + slack

    async def _subscribe(self, queues: list[str], prefetch: int) -> None:
        subscriptions = self.subscriptions
        async with subscriptions.changing:
            await subscriptions.pause(queues, urgent=False)
            can_wait = bool(self.buffer) and not self._active
            for queue in () if self._closing else queues:
                if queue not in self._active and (queue in self._quorum or not can_wait):
                    new = await subscriptions.start(Purpose.WORK, queue, queue, prefetch)
                    if new.tag in subscriptions.by_tag:  # or the broker has cancelled it already
                        self._active[queue] = new
                    self._is_drained = False
            if self.buffer.size > self._max_bytes:
                await subscriptions.pause(self._queues, urgent=True)

    async def pull(self, purpose: Purpose, source: str, queue: str, count: int) -> None:
        async def pull() -> None:
            async with self.subscriptions.changing:
                # A fetch may have resumed the queue meanwhile.
                if not self._closing and source not in self._active:
                    with self.stuck.guarding(self.connection, [source]):
                        await self.subscriptions.pull(purpose, source, queue, count)

        await shielded(pull())

    async def _catch_up(self) -> None:
        """Let what the queues have for us arrive, so that an empty fetch means empty queues."""
        for queue in list(self._active):
            await self.subscriptions.count_ready(queue)
        if not self.buffer:
            await self.barrier()
        self._is_drained = not self.buffer

    def _pause_soon(self, queues: list[str]) -> None:
        if self._active.keys() & queues and (self._pausing is None or self._pausing.done()):
            self._pausing = spawn(self.pause(queues))

    async def pause(self, queues: Iterable[str] = ()) -> None:
        """Take no more, from these queues or from all, until a fetch finds the buffer empty."""

        async def cancel() -> None:
            async with self.subscriptions.changing:
                await self.subscriptions.pause(queues or self._queues, urgent=True)
            self._changed.set()

        await shielded(cancel())

    async def stop(self) -> None:
        """Afterwards nothing more arrives."""
        self._closing = True
        await self.pause()
        await self.barrier()

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return to the buffer those that could not be handed back."""
        if held := list(filter(self.holds, deliveries)):
            self.buffer.put_back(held)
            self._changed.set()

    # Settling

    def holds(self, delivery: Delivery) -> bool:
        return self.unacked.get(delivery.receipt.tag) is delivery

    def held_since(self, moment: float) -> list[Delivery]:
        """In the order that they came, which a swap does not change."""
        held = [d for d in self.unacked.values() if d and d.receipt.since <= moment]
        return sorted(held, key=lambda d: d.receipt.arrived)

    def held_while_paused(self) -> list[Delivery]:
        paused = self.subscriptions.long_paused()
        held = self.unacked.values() if paused else ()
        return [d for d in held if d and d.receipt.subscription in paused]

    def content_of(self, delivery: Delivery) -> Content:
        buffer = self.in_transit if self.in_transit.has_spilled(delivery) else self.buffer
        try:
            return buffer.content_of(delivery)
        except OSError as error:
            raise self._unreadable(error) from None

    def adopt(self, delivery: Delivery, tag: int) -> int:
        """Hold `delivery` by its stand-in from now on. Returns the old tag, to be acked."""
        receipt: Receipt = delivery.receipt
        old, receipt.tag, receipt.since = receipt.tag, tag, time.monotonic()
        self.unacked[old], self.unacked[tag] = None, delivery
        if receipt.subscription:
            receipt.subscription.unacked -= 1
            receipt.subscription = None
        return old

    async def ack(self, deliveries: Iterable[Delivery]) -> None:
        await self.subscriptions.wait_to_ack()
        receipts = [delivery.receipt for delivery in deliveries if self.holds(delivery)]
        self.ack_tags({receipt.tag for receipt in receipts})
        await self.barrier()
        for receipt in receipts:
            receipt.settled = True

    def ack_tags(self, tags: set[int]) -> None:
        """One frame covers all that are older than the oldest which stays.

        The others go oldest first, as the broker searches for each from its oldest unacked one.
        """
        self._is_drained, self._acked_at = False, time.monotonic()
        for tag in tags:
            if delivery := self.unacked.pop(tag, None):
                self.buffer.forget(delivery)
                if delivery.receipt.subscription:
                    delivery.receipt.subscription.unacked -= 1
        stays = next(iter(self.unacked), 2**64)
        frames = [Basic.Ack(tag) for tag in sorted(tags) if tag > stays]
        if prefix := max((tag for tag in tags if tag < stays), default=0):
            frames.insert(0, Basic.Ack(prefix, multiple=True))
        self.connection.send(frames)

    async def flush_acks(self) -> None:
        """A channel gathers acks for a busy quorum queue, and drops them if it is closed then.

        A cancel sends its consumer's. One that was cancelled before is counted until it has none.
        """
        for each in list(self.subscriptions.by_tag.values()):
            await self.subscriptions.cancel(each)
        for queue in self._quorum:
            while time.monotonic() < self._acked_at + quorum.LAST_ACKS_SECONDS:
                found = await topology.find_queue(self.connection, queue)
                if found is None or not found.consumer_count:
                    break
                await asyncio.sleep(quorum.LAST_ACKS_SECONDS / 10)

    def _unreadable(self, error: OSError) -> TransportError:
        reason = f"the file of prefetched messages cannot be read: {error}"
        self.connection.end(reason)
        return self.connection.error(reason)

    # What the broker says

    def _on_method(self, method: int, arguments: bytes, content: Content) -> None:
        subscription = self.subscriptions.by_tag.get(short_text(arguments))
        if method == Basic.Cancel.index:
            self._cancelled(subscription)
        elif subscription is None:
            self.connection.end("a message came for a consumer that was cancelled")
        elif self.connection.alive:
            self.subscriptions.arrival.set()
            is_work = subscription.purpose is Purpose.WORK
            on_message = self._on_work_message if is_work else self._on_own_message
            on_message(subscription, arguments[1 + arguments[0] :], content)

    def _on_work_message(
        self, subscription: Subscription, arguments: bytes, content: Content
    ) -> None:
        tag, redelivered, exchange_size = _DELIVERY.unpack_from(arguments)
        if b"x-death" in content.properties:
            content = messages.without_our_deaths(content, lambda q: q.startswith(self._our_names))
        if exchange_size and (routing_key := arguments[_DELIVERY.size + exchange_size + 1 :]):
            content = messages.with_routing_key(content, routing_key)
        delivery, queue = read(f"{self.name}-{tag}", content)[0], subscription.queue
        self._hold(delivery, subscription, tag, content)
        if redelivered:
            delivery.suspect |= queue not in self._trusted
            if queue in self._quorum:
                self.returned.append(delivery)
                self.returning.add(queue)
        elif self._trusted or self.returning:
            self._trusted.discard(queue)
            self.returning.discard(queue)
        self.buffer.add(delivery)
        self._largest = max(self._largest, delivery.size)
        if self.buffer.size > self._max_bytes:
            self._pause_soon(self._queues)
        self._is_drained = False
        self._changed.set()

    def _on_own_message(self, source: Subscription, arguments: bytes, content: Content) -> None:
        tag, redelivered, _ = _DELIVERY.unpack_from(arguments)
        delivery, ours = read(f"{self.name}-{tag}", content)
        ticket = str(ours.get(STANDS_FOR))
        if source.purpose is Purpose.MOVE or not ticket.startswith(self.name):
            self._hold(delivery, source, tag, content)
            if delivery.delay and (stay := self.own[source.queue].waits.get(source.source)):
                delivery.receipt.stay_ends = time.monotonic() + stay - messages.waited(ours)
            self.in_transit.add(delivery)
        elif redelivered:
            self.connection.end("the holding queue took its messages back")
        else:
            self.unacked[tag] = None
            self.on_stand_in(ticket, tag)

    def _hold(self, delivery: Delivery, source: Subscription, tag: int, content: Content) -> None:
        source.unacked += 1
        now = source.heard_at = time.monotonic()
        delivery.receipt = Receipt(self, source.queue, content, tag, now, now, source)
        if delivery.delay:
            delivery.receipt.recorded = Progress.of(delivery)
        self.unacked[tag] = delivery

    def _cancelled(self, subscription: Subscription | None) -> None:
        """From 4.3 on, this is also how the broker says that it has taken old messages back."""
        if subscription is not None:
            if self.held_since(time.monotonic() - _OVERDUE_SHARE * self._timeout):
                self.connection.end("messages could not be renewed within consumer_timeout")
            elif subscription.purpose is Purpose.HOLD:
                self.connection.end("the holding queue was deleted, or its node is down")
            self.subscriptions.forget(subscription)
            self.interrupted = True
            self._changed.set()

    def _recall(self) -> None:
        for delivery in filter(None, self.unacked.values()):
            delivery.recalled = True
            if self._may_be_overlooked(delivery.receipt):
                try:
                    self._resender.add(delivery, self.content_of(delivery))
                except (OSError, TransportError) as error:
                    logger.warning("Could not keep a copy of message %s: %s", delivery.id, error)
        for each in self.unacked, self.buffer, self.in_transit, self.returned:
            each.clear()
        self._changed.set()
        self._on_recall()

    def _may_be_overlooked(self, receipt: Receipt) -> bool:
        source = receipt.subscription
        if source is None or source.tag in self.subscriptions.by_tag:
            return False
        connection = self.connection
        return receipt.queue in self._quorum and connection.lost and connection.version < (4, 3)
