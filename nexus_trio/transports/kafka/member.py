"""This worker as a member of its consumer group: polling, commits and rebalances."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors

from ..._util.errors import NexusError, describe
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from .clients import Clients, make, talking_to
from .ledger import Ledger
from .lifetime import STOP_SECONDS, start, stop_member
from .partition import Partition
from .records import Record, is_stray, parked_again, take_note

logger = logging.getLogger("nexus_trio.kafka")

_BUFFER_RECORDS = 4000
_BUFFER_BYTES = 16 * 2**20
_POLL_SECONDS = 1
_PROBE_SECONDS = 5
_WORTH_A_SEEK = 10_000


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """One life in the group. After a fatal error, the transport makes a new one."""

    def __init__(self, clients: Clients, on_recall: Callable[[], None]) -> None:
        self._clients = clients
        self._settings = settings = clients.settings
        self._on_recall = on_recall
        self._group = settings.require_group()
        # We seek by ourselves, so that nothing is ever skipped in silence.
        self._consumer = make(
            AIOKafkaConsumer, settings, group_id=self._group, auto_offset_reset="none"
        )
        self._partitions: dict[TopicPartition, Partition] = {}
        self._loading: asyncio.Task[None] | None = None
        self._committing = asyncio.Lock()
        self._news = asyncio.Event()
        self._room = asyncio.Event()
        self._settled = asyncio.Event()
        self._closing = False
        #: Why nothing is coming, when that is not because the topic is empty.
        self.trouble: Exception | None = None
        #: What ended the polling for good.
        self.fatal: Exception | None = None
        self._task = asyncio.create_task(self._run())

    # For the receiver

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        plan, must_commit = [], False
        for partition in list(self._partitions.values()):
            if count := min(limit, partition.available()):
                must_commit |= partition.reserve(count)
                plan.append((partition, count))
                limit -= count
                # To the back, so that each partition gets its turn.
                self._partitions[partition.name] = self._partitions.pop(partition.name)
        if not plan and self.trouble is not None:
            raise self.trouble.with_traceback(None)
        if must_commit:
            await self.commit()

        deliveries: list[Delivery] = []  # no waiting from here on, so cancellation loses none
        for partition, count in plan:
            if partition.delivering:
                taken, max_bytes = partition.take(count, max_bytes)
                deliveries += taken
        self._room.set()
        return deliveries

    async def wait(self) -> None:
        partitions = self._partitions.values()
        while not (self.trouble or self.fatal or any(p.available() for p in partitions)):
            self._news.clear()
            await self._news.wait()

    async def settle(
        self, deliveries: Sequence[Delivery], how: Callable[[Partition, Delivery], None]
    ) -> list[Delivery]:
        """Apply `how` and commit. Returns the deliveries whose partition has gone to another."""
        for delivery in deliveries:
            partition = delivery.receipt[0]
            if partition.owned:
                how(partition, delivery)
        touched = {delivery.receipt[0] for delivery in deliveries}
        gone = {partition for partition in touched if not partition.owned}
        self._settled.set()
        self._news.set()
        await self.commit()
        gone |= {partition for partition in touched if partition.unsaved and not partition.owned}
        return [delivery for delivery in deliveries if delivery.receipt[0] in gone] if gone else []

    async def commit(self) -> None:
        """Save every partition that has changed. Calls that queue up share one request."""
        async with talking_to(self._settings), self._committing:
            changed = {p: p.snapshot() for p in self._partitions.values() if p.unsaved}
            if not changed:
                return
            self._news.set()  # a snapshot may find that a partition is no longer crowded
            try:
                await self._consumer.commit({p.name: commit for p, (commit, _) in changed.items()})
            except (errors.CommitFailedError, errors.IllegalStateError):
                logger.warning("The group has moved on without this worker, which will rejoin")
                self._drop(list(changed))
            else:
                for partition, (_, state) in changed.items():
                    partition.saved(state)

    async def close(self) -> None:
        self._closing = True
        self._settled.set()
        tasks = [task for task in (self._task, self._loading) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._leave(STOP_SECONDS)
        await stop_member(self._consumer)

    # Rebalances

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # In a task of its own, since there are no heartbeats until this returns.
        self._consumer.pause(*assigned)
        if not self._closing:
            self._loading = asyncio.create_task(self._load(sorted(assigned)))

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Hand back what has not started, let the rest finish for a bounded time, and commit."""
        self._stop_delivering(list(self._partitions.values()))
        try:
            async with asyncio.timeout(self._settings.drain_timeout):
                while not self._closing and any(p.out for p in self._partitions.values()):
                    self._settled.clear()
                    await self._settled.wait()
        except TimeoutError:
            logger.warning(
                "%d message(s) outlasted the drain_timeout of a rebalance, and will be repeated",
                sum(partition.out for partition in self._partitions.values()),
            )
        await self._leave(_PROBE_SECONDS)

    async def _leave(self, seconds: float) -> None:
        partitions = list(self._partitions.values())
        self._stop_delivering(partitions)
        for partition in partitions:
            partition.end_cleanly()
        try:
            async with talking_to(self._settings, seconds):
                await self.commit()
        except TransportError as error:
            logger.warning("The last commit failed, so messages may be repeated: %s", error)
        self._drop(partitions)

    def _stop_delivering(self, partitions: list[Partition]) -> None:
        if self._loading is not None:
            self._loading.cancel()
        for partition in partitions:
            partition.stop_delivering()
        self._on_recall()

    def _drop(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            partition.disown()
            if self._partitions.get(partition.name) is partition:
                del self._partitions[partition.name]
        self._settled.set()
        self._on_recall()

    async def _load(self, names: list[TopicPartition]) -> None:
        """Pick up where the last owner left off."""
        while names:
            try:
                async with talking_to(self._settings):
                    ledgers = await self._clients.ledgers(names)
                    async with self._clients.reader() as reader:
                        begins = await reader.beginning_offsets(names)
                        ends = await reader.end_offsets(names)
            except Exception as error:
                self._report(error)
                await asyncio.sleep(1)
                continue
            for name in names:
                ledger = ledgers.get(name) or Ledger(self._settings.start_at(name, begins, ends))
                ledger.suspect_below = min(ledger.suspect_below, ends[name])
                self._own(name, ledger)
            self.trouble = None
            break
        own = [str(name.partition) for name in names if name.topic == self._settings.topic]
        logger.info("Assigned partitions of %s: %s", self._settings.topic, ", ".join(own) or "none")

    def _own(self, name: TopicPartition, ledger: Ledger) -> None:
        prefix = f"{name.partition}-" if name.topic == self._settings.topic else "requeued-"
        self._partitions[name] = Partition(name, ledger, prefix)
        self._consumer.seek(name, ledger.offset)
        self._consumer.resume(name)
        self._room.set()

    # Polling

    async def _run(self) -> None:
        upkeep = asyncio.create_task(self._keep_up())
        try:
            async with talking_to(self._settings):
                await start(self._consumer)
            topics = [self._settings.topic, self._settings.failed_topic]
            self._consumer.subscribe(topics, listener=self)
            while True:
                try:
                    await self._poll()
                except errors.OffsetOutOfRangeError as error:
                    await self._resume_at_earliest(*error.args[0])
                except errors.NoOffsetForPartitionError:
                    pass  # `_load` is about to seek
        except Exception as error:
            self._report(error)
            self.fatal = self.trouble
        finally:
            upkeep.cancel()

    async def _poll(self) -> None:
        # Pausing throws away what aiokafka has prefetched, so first give the handlers a moment.
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                while self._is_full():
                    self._room.clear()
                    await self._room.wait()
        full = self._is_full()
        for name in self._consumer.assignment():
            partition = self._partitions.get(name)
            wanted = partition is not None and partition.may_grow and not full
            (self._consumer.resume if wanted else self._consumer.pause)(name)

        # Even with everything paused: a member that does not poll is put out of the group.
        fetched = await self._consumer.getmany(
            timeout_ms=0 if full else _POLL_SECONDS * 1000, max_records=_BUFFER_RECORDS // 2
        )
        strays = [
            (partition, stray)
            for name, records in fetched.items()
            if (partition := self._partitions.get(name)) and partition.delivering
            if (stray := self._receive(partition, records))
        ]
        for partition, stray in strays:
            await self._clients.write(stray.topic, [parked_again(stray)], 0)
            if partition.delivering:
                self._consumer.seek(partition.name, stray.offset + 1)
        await asyncio.sleep(0)  # `getmany` does not yield when it has records at hand

    def _receive(self, partition: Partition, records: list[Record]) -> Record | None:
        """Stops short of a stray and returns it, so that no commit passes it before it is safe."""
        position, stray, topic = records[-1].offset + 1, None, self._settings.topic
        if partition.name.topic != topic:
            unread = (r for r in records if r.offset >= partition.ledger.frontier)
            if stray := next((r for r in unread if is_stray(r, topic, self._group)), None):
                self._consumer.seek(partition.name, position := stray.offset)
            records = [r for r in records if r.offset < position and self._is_requeued(r)]
        partition.receive(records)
        partition.reached(position)
        if partition.next_wanted > position + _WORTH_A_SEEK:
            self._consumer.seek(partition.name, partition.next_wanted)
        self.trouble = None
        self._news.set()
        return stray

    def _is_requeued(self, record: Record) -> bool:
        note = take_note(record, self._settings.topic, self._group)
        return note is not None and note.kind == "requeued"

    def _is_full(self) -> bool:
        growing = [partition for partition in self._partitions.values() if partition.may_grow]
        return (
            sum(len(partition.buffer) for partition in growing) >= _BUFFER_RECORDS
            or sum(partition.buffered_bytes for partition in growing) >= _BUFFER_BYTES
        )

    async def _resume_at_earliest(self, name: TopicPartition) -> None:
        partition = self._partitions.get(name)
        async with talking_to(self._settings), self._clients.reader() as reader:
            begin = (await reader.beginning_offsets([name]))[name]
        if partition is None or not partition.delivering:
            return
        position = await self._consumer.position(name)
        ours = name.topic == self._settings.topic
        if position < begin:
            if ours:
                logger.error(
                    "Kafka deleted up to %d message(s) of %s-%d before they were handled; "
                    "resuming at offset %d",
                    partition.ledger.unfinished(position, begin), *name, begin,
                )  # fmt: skip
            partition.reached(begin)
            self._consumer.seek(name, begin)
        else:
            logger.error(
                "Offset %d is past the end of %s-%d, which was truncated or made anew; "
                "resuming at offset %d, with 0 skipped", position, *name, begin,
            )  # fmt: skip
            self._drop([partition])
            self._own(name, Ledger(begin))

    async def _keep_up(self) -> None:
        """Commit past gaps, such as transaction markers, and find out why nothing is coming."""
        for tick in itertools.count(1):
            await asyncio.sleep(_POLL_SECONDS)
            try:
                async with talking_to(self._settings):
                    for partition in list(self._partitions.values()):
                        if partition.delivering:
                            position = await self._consumer.position(partition.name)
                            if partition.delivering:
                                partition.reached(position)
                    await self.commit()
                    if self.trouble is not None or tick % _PROBE_SECONDS == 0:
                        await self._clients.partitions(self._settings.topic)
                        if self._loading is None or self._loading.done():
                            self.trouble = None
            except TransportError as error:
                self._report(error)

    def _report(self, error: Any) -> None:
        if not isinstance(error, NexusError):
            error = TransportError(f"Kafka at {self._settings.brokers}: {describe(error)}")
        self.trouble = error
        self._news.set()
