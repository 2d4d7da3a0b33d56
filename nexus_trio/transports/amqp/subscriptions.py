"""Starting and cancelling the consumers of one channel, at no cost to any message.

A consumer's prefetch is fixed when it starts, and quorum queues have no limit for a whole channel.
So the prefetch follows the receiver's window by cancelling the consumer and starting another.

A quorum queue makes that harder in two ways:

- It takes back what is on its way to a consumer when that is cancelled. Those messages lose one of
  their deliveries, and look like a crash's. Nothing is on its way to a consumer that has used up
  its prefetch, so the acks wait until it has, and the cancel goes first.
- Before RabbitMQ 4.3, it overlooks a cancelled consumer's messages if our node of a cluster dies.
  So the next consumer has the same tag, which makes it the same consumer to the queue. That
  crashes the channel before 3.13, and confuses a queue with a single active consumer. There, and
  when a pause lasts, the messages are swapped for stand-ins instead.
"""

import asyncio
import enum
import itertools
import math
import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs
from pamqp.commands import Basic

from . import topology
from .connection import Connection
from .methods import Consume, DeclareQueue
from .settings import Settings

MAX_PREFETCH = 2**16 - 1
#: A queue that has sent nothing for so many seconds is unlikely to in the next moment.
_QUIET_SECONDS = 1
#: How long a queue that has messages ready may take to send the next.
_SENDING_SECONDS = 0.25
#: After finding a bad moment to cancel, it does not look again for this long.
_RECHECK_SECONDS = 0.1
_PAUSE_SECONDS = 0.5


class Purpose(enum.Enum):
    WORK = enum.auto()
    #: To hold our stand-ins.
    HOLD = enum.auto()
    #: To move messages out of a wait queue, or out of a holding queue that may have no owner.
    MOVE = enum.auto()


@attrs.define(eq=False)
class Subscription:
    tag: str
    purpose: Purpose
    #: The queue that it consumes, and the work queue that its messages belong to.
    source: str
    queue: str
    prefetch: int
    unacked: int = 0
    heard_at: float = attrs.field(factory=time.monotonic)
    recheck_at: float = 0
    cancelled_at: float = 0

    @property
    def credit(self) -> int:
        return self.prefetch - self.unacked

    @property
    def at_rest(self) -> bool:
        """No message can be on its way to it, or none is likely to be."""
        return self.credit <= 0 or time.monotonic() > self.heard_at + _QUIET_SECONDS


class Subscriptions:
    """Hold `changing` to start or cancel one."""

    def __init__(self, connection: Connection, settings: Settings, quorum: Collection[str]) -> None:
        self._connection = connection
        self._settings = settings
        self._quorum = quorum
        self.by_tag: dict[str, Subscription] = {}
        #: Those that keep the buffer filled, by queue.
        self.active: dict[str, Subscription] = {}
        self._latest: dict[str, Subscription] = {}  # the same for quorum queues, paused or not
        self._cancelled: set[Subscription] = set()  # of quorum queues, until they have no messages
        self.changing = asyncio.Lock()
        #: To be set when a message comes.
        self.arrival = asyncio.Event()
        self._may_ack = asyncio.Event()
        self._may_ack.set()
        self._numbers = itertools.count()
        self._takes_timeout: dict[str, bool] = {}  # by queue
        self._prefetch = 0
        # The broker was still keeping this connection at that time, by both clocks.
        self._confirmed_at = time.monotonic(), time.time()

    async def start(self, purpose: Purpose, source: str, queue: str, count: int) -> Subscription:
        """A quorum queue's has room for the last one's messages too, so it is replaced seldom."""
        arguments = await self._arguments(purpose, source, queue)
        new = Subscription(str(next(self._numbers)), purpose, source, queue, count)
        if source in self._quorum:
            if last := self._latest.get(source):
                count = min(count + last.unacked, MAX_PREFETCH)
                competes = self._settings.has_competing_consumers(source)
                if competes and self._connection.version >= (3, 13):
                    new, last.heard_at = last, time.monotonic()
                    self._cancelled.discard(last)
            self._latest[source] = new
        self._prefetch = new.prefetch = count
        await self.barrier()
        self.by_tag[new.tag] = new
        await self._connection.call(Consume(0, source, new.tag, arguments=arguments))
        return new

    async def _arguments(self, purpose: Purpose, source: str, queue: str) -> dict[str, Any]:
        """From 4.3 on the broker never tells the timeout that it enforces, so we name ours.

        Without any, it would keep for good what it overlooks after two faults in a cluster.
        """
        if purpose is Purpose.MOVE:
            # The owner of a holding queue must get its stand-ins, whoever else is there.
            return {"x-priority": -1}
        if queue in self._quorum and source not in self._takes_timeout:
            self._takes_timeout[source] = await topology.takes_timeout(self._connection, source)
        if self._takes_timeout.get(source):
            return {"x-consumer-timeout": math.ceil(self._settings.consumer_timeout * 1000)}
        return {}

    async def pull(self, purpose: Purpose, source: str, queue: str, count: int) -> None:
        """Have `count` messages come, or all that there are, and no more."""
        subscription = await self.start(purpose, source, queue, count)
        async with self._acks_held(source):
            await self._fill(subscription)
            if subscription.credit > 0 or purpose is not Purpose.MOVE:
                await self.cancel(subscription)

    async def end_pulls(self) -> None:
        """A pull of messages to move is cancelled only now, when they are copied."""
        async with self.changing:
            for each in [s for s in self.by_tag.values() if s.purpose is Purpose.MOVE]:
                await self.cancel(each)

    async def pause(self, queues: Iterable[str], *, urgent: bool) -> None:
        """Unless it is `urgent`, one goes on to which a message may be on its way."""
        for active in filter(None, map(self.active.get, queues)):
            if active.queue not in self._quorum:
                await self.cancel(active)
            elif urgent or active.at_rest or await self._has_backlog(active):
                async with self._acks_held(active.queue):
                    await self._fill(active)
                    if urgent or active.at_rest:
                        await self.cancel(active)

    async def cancel(self, subscription: Subscription) -> None:
        await self._connection.call(Basic.Cancel(subscription.tag))
        self._end(subscription)

    async def _has_backlog(self, subscription: Subscription) -> bool:
        if time.monotonic() < subscription.recheck_at:
            return False
        subscription.recheck_at = time.monotonic() + _RECHECK_SECONDS
        return await self.count_ready(subscription.source) > 0

    @asynccontextmanager
    async def _acks_held(self, queue: str) -> AsyncIterator[None]:
        if queue in self._quorum:
            self._may_ack.clear()
        try:
            yield
        finally:
            self._may_ack.set()

    async def _fill(self, subscription: Subscription) -> None:
        """Until it has used up its prefetch, or its queue has nothing more for it."""
        deadline = time.monotonic() + _SENDING_SECONDS
        while subscription.credit > 0 and subscription.tag in self.by_tag:
            before = subscription.unacked
            self.arrival.clear()
            if await self.count_ready(subscription.source) and subscription.credit > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SENDING_SECONDS):
                        await self.arrival.wait()
            elif time.monotonic() > deadline:  # it is a steady trickle
                return
            await self.barrier()
            if subscription.unacked == before:
                return

    def forget(self, subscription: Subscription) -> None:
        """The broker has cancelled it."""
        self._end(subscription)
        self._latest.pop(subscription.source, None)
        self._takes_timeout.pop(subscription.source, None)  # it may come back as another type

    def _end(self, subscription: Subscription) -> None:
        if subscription.source in self._quorum:
            subscription.cancelled_at = time.monotonic()
            self._cancelled.add(subscription)
        self.by_tag.pop(subscription.tag, None)
        if self.active.get(subscription.queue) is subscription:
            del self.active[subscription.queue]

    def long_paused(self) -> set[Subscription]:
        """Those whose messages a quorum queue may overlook, and that are not about to resume."""
        before = time.monotonic() - _PAUSE_SECONDS
        self._cancelled = {each for each in self._cancelled if each.unacked}
        return {each for each in self._cancelled if each.cancelled_at < before}

    async def wait_to_ack(self) -> None:
        while not self._may_ack.is_set():
            await self._may_ack.wait()

    async def count_ready(self, queue: str) -> int:
        found = await self._connection.call(DeclareQueue(0, queue, passive=True))
        return int(found.message_count)

    async def barrier(self, seconds: float | None = None) -> None:
        """An ack has no answer, but a channel works in order: any later answer will do."""
        asked_at = time.monotonic(), time.time()
        await self._connection.call(Basic.Qos(prefetch_count=self._prefetch), seconds)
        self._confirmed_at = max(self._confirmed_at, asked_at)

    @property
    def unconfirmed_for(self) -> float:
        """The monotonic clock stands still while the machine sleeps, so the other counts too."""
        return max(time.monotonic() - self._confirmed_at[0], time.time() - self._confirmed_at[1])
