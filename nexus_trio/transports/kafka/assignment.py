"""The partitions that this worker owns: delivering from them, settling, and committing."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from aiokafka import TopicPartition, errors

from ..._util.errors import NexusError, describe
from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from .clients import no_leader
from .errors import NoTopicIdError, talking_to
from .ledger import Ledger
from .partition import Partition
from .records import REQUEUED_PREFIX
from .settings import Settings

logger = Logger("nexus_trio.kafka")

# A commit with thousands of waits takes milliseconds to encode. A rest after it leaves most of
# the processor to the handlers, and the next commit then serves more messages.
_COSTLY_SECONDS, _REST_FACTOR, _LONGEST_REST = 0.003, 4, 0.2

Settlement: TypeAlias = Callable[[Partition, list[Delivery]], None]


class Assignment:
    def __init__(self, consumer: Any, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._consumer = consumer
        self._settings = settings
        self._on_recall = on_recall
        self._committing = asyncio.Lock()
        self._changed = asyncio.Event()
        self.partitions: dict[TopicPartition, Partition] = {}
        #: Why nothing is coming, when that is not because the topic is empty.
        self.trouble: Exception | None = None
        #: Why nothing may be delivered until the topics' ids have been checked again.
        self.unchecked: TransportError | None = None
        #: The partitions that are ours and have no leader that we can reach.
        self.leaderless: list[TopicPartition] = []
        #: Why a partition gives no more. Trio's thread reads it.
        self.blocked_by: str | None = None
        self._told_of_block = False
        #: The receiver has asked for messages, and has had none since.
        self.is_awaited = True
        self._last_cost = self._next_commit_at = 0.0

    def notify(self) -> None:
        """Call this after any change to a partition."""
        blocked = [each for each in self.partitions.values() if each.nearly_blocked]
        reason = blocked[0].why_blocked() if blocked else None
        if len(blocked) > 1:
            reason = f"{reason} ({len(blocked)} partitions are in this state)"
        self.blocked_by = no_leader(self.leaderless) if self.leaderless else reason
        self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def report(self, error: Exception) -> None:
        if isinstance(error, NoTopicIdError):
            # The brokers told ids at the start, so the worker waits for them and does not exit.
            error = self.unchecked = TransportError(str(error))
        elif not isinstance(error, NexusError):
            error = TransportError(f"Kafka at {self._settings.brokers}: {describe(error)}")
        self.trouble = error
        self.notify()

    # For the receiver

    def has_news(self) -> bool:
        """A new block counts, since the receiver asks for `blocked_by` only between fetches."""
        if self.trouble or self.unchecked or (self.blocked_by and not self._told_of_block):
            return True
        return any(partition.ready for partition in self.partitions.values())

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        self._told_of_block = self.blocked_by is not None
        if self.unchecked is not None:
            raise (self.trouble or self.unchecked).with_traceback(None)
        taken: dict[Partition, list[Delivery]] = {}
        for partition in list(self.partitions.values()):
            if limit > 0 and max_bytes > 0 and partition.ready:
                taken[partition], max_bytes = partition.take(limit, max_bytes)
                limit -= len(taken[partition])
                # To the back, so that each partition gets its turn.
                self.partitions[partition.name] = self.partitions.pop(partition.name)
        self.is_awaited = not taken
        self.notify()
        if not taken:
            if self.trouble is not None:
                raise self.trouble.with_traceback(None)
            return []

        deliveries: list[Delivery] = []
        try:
            if not all(partition.is_in_lead(its) for partition, its in taken.items()):
                await self.commit()
            await self._confirm(list(taken))
            for partition in [each for each in taken if each.may_hand_over(taken[each])]:
                deliveries += taken.pop(partition)
        finally:
            for partition, rest in taken.items():
                partition.put_back(rest)
                self.notify()
        return deliveries

    async def settle(self, deliveries: Sequence[Delivery], how: Settlement) -> list[Delivery]:
        """Apply `how` and commit. Returns the deliveries whose partition has gone to another."""
        touched: dict[Partition, list[Delivery]] = defaultdict(list)
        for delivery in deliveries:
            touched[delivery.receipt.partition].append(delivery)
        gone = {partition for partition in touched if not partition.owned}
        for partition in touched.keys() - gone:
            how(partition, touched[partition])
        self.notify()
        await self.commit()
        gone |= {partition for partition in touched if partition.unsaved and not partition.owned}
        return (
            [delivery for delivery in deliveries if delivery.receipt.partition in gone]
            if gone
            else []
        )

    async def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """In a rebalance they are recalled, but stay ours to settle for as long as commits pass."""
        await self._confirm(list({delivery.receipt.partition for delivery in deliveries}))
        return await self.settle(deliveries, Partition.touch)

    async def _confirm(self, partitions: list[Partition]) -> None:
        if any(partition.delivering for partition in partitions):
            lease, timeout = self._settings.lease, self._settings.membership_timeout
            async with talking_to(self._settings):
                if not await self._consumer.confirm_membership(lease, timeout):
                    self.stop_delivering(partitions)

    async def commit(self) -> None:
        """Save every partition that has changed. Calls that queue up share one request."""
        async with talking_to(self._settings), self._committing:
            if not any(partition.unsaved for partition in self.partitions.values()):
                return
            if (rest := self._next_commit_at - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            owned, began = list(self.partitions.values()), time.thread_time()
            changed = {p: p.snapshot() for p in owned if p.unsaved}
            if not changed:  # they were dropped during the rest
                return
            self._rest_after(time.thread_time() - began)
            self.notify()  # a snapshot finds out how much room a partition has
            try:
                await self._consumer.commit({p.name: commit for p, (commit, _) in changed.items()})
            except (errors.CommitFailedError, errors.IllegalStateError):
                logger.warning("The group has moved on without this worker, which will rejoin")
                self.drop(owned)
            else:
                for partition, (_, changes) in changed.items():
                    partition.saved(changes)

    def _rest_after(self, cost: float) -> None:
        """One costly commit alone may have been a run of the garbage collector."""
        usual, self._last_cost = min(cost, self._last_cost), cost
        if usual > _COSTLY_SECONDS:
            self._next_commit_at = time.monotonic() + min(_REST_FACTOR * usual, _LONGEST_REST)

    # Gaining and losing partitions

    def own(self, name: TopicPartition, ledger: Ledger) -> None:
        prefix = f"{name.partition}-" if name.topic == self._settings.topic else REQUEUED_PREFIX
        self.partitions[name] = Partition(name, ledger, prefix)
        self._consumer.seek(name, ledger.offset)
        self._consumer.resume(name)
        self.notify()

    def start_over(self, partition: Partition, ledger: Ledger) -> None:
        """Its offsets have come to mean other messages."""
        self.drop([partition])
        self.own(partition.name, ledger)

    def stop_delivering(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            partition.stop_delivering()
        self.notify()
        self._on_recall()

    def drop(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            partition.disown()
            if self.partitions.get(partition.name) is partition:
                del self.partitions[partition.name]
        self.notify()
        self._on_recall()
