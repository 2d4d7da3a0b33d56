"""Moving records from the consumer into the partitions' buffers, within a bound on memory.

aiokafka would prefetch for every partition that is not paused, with no bound on the sum. So all
are paused unless it has run dry and there is room. It then holds one answer from each broker.
"""

import asyncio
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition, errors

from ..._util.allocator import return_freed_memory
from ..._util.logs import Logger
from .assignment import Assignment
from .clients import WORTH_A_SEEK, Clients
from .failed import FailedTopic
from .ledger import Ledger, origin_of
from .partition import Partition
from .records import Record, is_stray, parked_again, take_note

logger = Logger("nexus_trio.kafka")

_BUFFER_RECORDS = 4000
_BUFFER_BYTES = 8 * 2**20
#: Blocked partitions have an allowance of their own, so that they never stop the others.
_BLOCKED_RECORDS = 20_000
# aiokafka counts in records, and compressed ones grow as it hands them over. So we ask for slices.
_SLICE_RECORDS = 250
_SLICE_BYTES = 2**20
#: aiokafka makes several copies of a record, so ones this large are not read ahead.
_LARGE_BYTES = 4 * 2**20
_POLL_SECONDS = 1
_BLOCKED_POLL_SECONDS = 0.05


class Poller:
    def __init__(
        self, consumer: Any, clients: Clients, failed: FailedTopic, assignment: Assignment
    ) -> None:
        self._failed = failed
        self._consumer = consumer
        self._clients = clients
        self._settings = clients.settings
        self._group = clients.settings.require_group()
        self._assignment = assignment
        self._partitions = assignment.partitions
        self._slice = 1
        self._records_are_large = False

    async def run(self) -> None:
        while True:
            try:
                await self._poll()
            except errors.OffsetOutOfRangeError as error:
                await self._resume_at_earliest(*error.args[0])
            except errors.NoOffsetForPartitionError:
                pass  # the member is about to seek

    async def _poll(self) -> None:
        # Polling a paused partition throws its prefetch away, so first give the handlers a moment.
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._assignment.until(self._room)
        room, blocked = self._room(), [p for p in self._partitions.values() if p.blocked]
        self._limit_buffers(blocked)
        if room and self._records_are_large:
            return_freed_memory()
        for name in self._consumer.assignment():
            partition = self._partitions.get(name)
            if room and partition and partition.delivering and not partition.blocked:
                self._consumer.resume(name)
            else:
                self._consumer.pause(name)
                self._consumer.free_prefetch(name)

        # Even with everything paused: a member that does not poll is put out of the group.
        seconds = 0 if not room else _BLOCKED_POLL_SECONDS if blocked else _POLL_SECONDS
        if not await self._read(seconds, room) or not self._room():
            self._consumer.pause(*self._consumer.assignment())
        await asyncio.sleep(0)  # `getmany` does not yield when it has records at hand

    def _room(self) -> int:
        """How many more bytes may be buffered."""
        if self._records_are_large and not self._assignment.is_awaited:
            return 0
        flowing = [partition for partition in self._partitions.values() if not partition.blocked]
        if sum(len(partition.buffer) for partition in flowing) >= _BUFFER_RECORDS:
            return 0
        return max(_BUFFER_BYTES - sum(partition.buffered_bytes for partition in flowing), 0)

    def _limit_buffers(self, blocked: list[Partition]) -> None:
        if (
            sum(len(partition.buffer) for partition in blocked) > _BLOCKED_RECORDS
            or sum(partition.buffered_bytes for partition in blocked) > _BUFFER_BYTES
        ):
            for partition in blocked:
                if partition.buffer:
                    self._consumer.seek(partition.name, partition.discard_buffer())

    async def _read(self, seconds: float, room: int) -> bool:
        """Buffer what comes within `seconds`, up to `room`. True if aiokafka has no more."""
        total = 0
        while True:
            asked = self._slice
            fetched = await self._consumer.getmany(timeout_ms=seconds * 1000, max_records=asked)
            if count := sum(map(len, fetched.values())):
                size = await self._receive(fetched)
                self._records_are_large = size >= count * _LARGE_BYTES
                fitting = _SLICE_BYTES * count // (size + 1)
                self._slice = max(min(2 * asked, _SLICE_RECORDS, fitting), 1)
                seconds, room, total = 0, room - size, total + count
                self._assignment.trouble = None
                self._assignment.notify()
            if count < asked or room <= 0 or total >= _BUFFER_RECORDS // 2:
                return count < asked

    async def _receive(self, fetched: dict[TopicPartition, list[Record]]) -> int:
        """Returns how many bytes that was."""
        size, strays = 0, []
        for name, records in fetched.items():
            if (partition := self._partitions.get(name)) is None or not partition.delivering:
                continue
            position = records[-1].offset + 1
            if name.topic == self._settings.topic:
                size += partition.receive(records)
                if len(records[-1].value or b"") >= _LARGE_BYTES:
                    self._consumer.seek(name, position)  # so that aiokafka lets go of its copy
                    return_freed_memory()
            else:
                # Stop short of a stray, so that no commit passes it before it is safe.
                if stray := self._first_stray(partition, records):
                    strays.append((partition, stray))
                    self._consumer.seek(name, position := stray.offset)
                requeued = [r for r in records if r.offset < position and self._is_requeued(r)]
                size += partition.receive(requeued, timestamps=False)
            partition.reached(position)
            if partition.next_wanted > position + WORTH_A_SEEK:
                self._consumer.seek(name, partition.next_wanted)
        for partition, stray in strays:
            await self._failed.write([parked_again(stray)])
            if partition.delivering:
                self._consumer.seek(partition.name, stray.offset + 1)
        return size

    def _first_stray(self, partition: Partition, records: list[Record]) -> Record | None:
        unread = (record for record in records if record.offset >= partition.ledger.frontier)
        return next((r for r in unread if is_stray(r, self._settings.topic, self._group)), None)

    def _is_requeued(self, record: Record) -> bool:
        note = take_note(record, self._settings.topic, self._group)
        return note is not None and note.kind == "requeued"

    async def _resume_at_earliest(self, name: TopicPartition) -> None:
        partition = self._partitions.get(name)
        topic = await self._clients.with_id(await self._clients.topic(name.topic))
        offsets = (await self._clients.ranges(topic, [name]))[name]
        if partition is None or not partition.delivering:
            return
        position = await self._consumer.position(name)
        ours, begin = name.topic == self._settings.topic, offsets.start
        if position < begin:
            if ours:
                logger.error(
                    "Kafka deleted up to %d message(s) of %s-%d before they were handled; "
                    "resuming at offset %d",
                    partition.ledger.unfinished(position, begin), *name, begin,
                )  # fmt: skip
            partition.reached(begin)
            self._consumer.seek(name, begin)
        elif position > offsets.stop:
            logger.error(
                "Offset %d is past the end of %s-%d, which was truncated or made anew; "
                "resuming at offset %d, with 0 skipped", position, *name, begin,
            )  # fmt: skip
            self._assignment.start_over(partition, Ledger(begin, origin_of(topic)))
