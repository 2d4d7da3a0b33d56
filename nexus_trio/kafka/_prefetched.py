"""Records that aiokafka has handed over and the user has not been given yet."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

import aiokafka

from ._repairs import Consumer
from .structs import ConsumerRecord, OffsetAndMetadata, TopicPartition

Record = ConsumerRecord[Any, Any]
Partitions = Sequence[TopicPartition]


class Prefetched:
    """The records of one assignment. The asyncio loop fills it, and Trio empties it.

    aiokafka counts them as consumed, so every offset that it commits is corrected here. A
    rebalance is flagged before its commit reads the offsets, and the lock does the rest: a
    record is either given and committed, or neither.
    """

    def __init__(self, subscription: Any) -> None:
        self.assignment = subscription.assignment
        self._subscription = subscription
        self._lock = threading.Lock()
        self._held: dict[TopicPartition, deque[Record]] = {}
        self._fetched_offsets = self.assignment.all_consumed_offsets
        self.assignment.all_consumed_offsets = self.given_offsets

    def is_current(self) -> bool:
        return not self._subscription._reassignment_in_progress and self.assignment.active

    def ready(self, wanted: Partitions) -> TopicPartition | None:
        """The first partition that has a record to give."""
        with self._lock:
            if self.is_current():
                for tp in self._held:
                    if (not wanted or tp in wanted) and not self.assignment.state_value(tp).paused:
                        return tp
        return None

    def peek(self, tp: TopicPartition, count: int | None) -> list[Record]:
        with self._lock:
            return list(islice(self._held.get(tp, ()), count))

    def give(self, tp: TopicPartition, first: Record, count: int) -> bool:
        """Count peeked records as consumed, unless a seek or a revoke has overtaken them."""
        with self._lock:
            held = self._held.get(tp)
            if not held or held[0] is not first or not self.is_current():
                return False
            if count == len(held):
                del self._held[tp]
            else:
                for _ in range(count):
                    held.popleft()
            return True

    def add(self, batches: dict[TopicPartition, list[Record]]) -> None:
        with self._lock:
            for tp, records in batches.items():
                self._held.setdefault(tp, deque()).extend(records)

    def drop(self, partitions: Partitions) -> None:
        with self._lock:
            for tp in partitions:
                self._held.pop(tp, None)

    def given_offsets(self) -> dict[TopicPartition, OffsetAndMetadata]:
        with self._lock:
            unread = {tp: OffsetAndMetadata(held[0].offset, "") for tp, held in self._held.items()}
        return {**self._fetched_offsets(), **unread}


class PrefetchingConsumer(Consumer):
    """aiokafka's consumer, which knows what is prefetched. All but `poll` runs on asyncio."""

    prefetched: Prefetched | None = None
    _fetcher: Any
    _coordinator: Any

    def poll(self) -> Prefetched | None:
        """From Trio. It counts towards `max_poll_interval_ms`, and lets an error go first."""
        self._subscription._last_fetch_ended = time.monotonic()
        return None if getattr(self._coordinator, "_pending_exception", None) else self.prefetched

    async def fill(self, wanted: Partitions, deadline: float | None, count: int | None) -> bool:
        """Wait until a record is prefetched. Nothing travels in the result, so none is lost."""
        state = self._subscription
        if self._coordinator is None:
            raise aiokafka.errors.IllegalStateError("The consumer is not started")
        # Not aiokafka's own `getmany`: when cancelled, it leaks a waiter and this count.
        state._fetch_count += 1
        try:
            while not self._closed:
                self._coordinator.check_errors()
                if state.reassignment_in_progress:
                    state._assignment_waiters[:] = [
                        w for w in state._assignment_waiters if not w.done()
                    ]
                    await state.wait_for_assignment()
                    continue
                if await self._top_up(wanted, count):
                    return True
                if deadline is not None and time.monotonic() >= deadline:
                    break
                waiter = self._fetcher._create_fetch_waiter()
                try:
                    timeout = None if deadline is None else deadline - time.monotonic()
                    await asyncio.wait([waiter], timeout=timeout)
                    if waiter.done():
                        waiter.result()
                finally:
                    waiter.cancel()
            return False
        finally:
            state._fetch_count -= 1
            state._last_fetch_ended = time.monotonic()

    async def _top_up(self, wanted: Partitions, count: int | None) -> bool:
        """Never suspends, so no commit sees records that have left aiokafka and not arrived."""
        subscription = self._subscription.subscription
        if self.prefetched is None:
            self._drop_on_seek()
        if self.prefetched is None or self.prefetched.assignment is not subscription.assignment:
            self.prefetched = Prefetched(subscription)
        if self.prefetched.ready(wanted):
            return True
        if not self._fetcher._records:
            return False
        before = self.prefetched._fetched_offsets()
        try:
            batches = await self._fetcher.fetched_records(wanted, 0, count)
        except Exception:
            # A corrupt batch takes with it what was already read from other partitions.
            for tp, (offset, _) in self.prefetched._fetched_offsets().items():
                if offset != before[tp].offset:
                    self._fetcher.seek_to(tp, before[tp].offset)
            raise
        self.prefetched.add(batches)
        return bool(batches)

    def _drop_on_seek(self) -> None:
        """Every kind of seek ends in one of these two methods."""
        seek_to, reset = self._fetcher.seek_to, self._fetcher.request_offset_reset

        def drop(partitions: Partitions) -> None:
            if self.prefetched is not None:
                self.prefetched.drop(partitions)

        def drop_and_seek(tp: TopicPartition, offset: int) -> None:
            drop([tp])
            seek_to(tp, offset)

        def drop_and_reset(partitions: Partitions, strategy: int) -> Any:
            drop(partitions)
            return reset(partitions, strategy)

        self._fetcher.seek_to, self._fetcher.request_offset_reset = drop_and_seek, drop_and_reset

    def put_back(self, tp: TopicPartition) -> None:
        """Have the partition's records fetched again, so that the others get their turn."""
        prefetched = self.prefetched
        if prefetched and prefetched.is_current() and (held := prefetched.peek(tp, 1)):
            self._fetcher.seek_to(tp, held[0].offset)

    async def given_position(self, tp: TopicPartition) -> int:
        fetched: int = await self.position(tp)
        prefetched = self.prefetched
        if prefetched and prefetched.assignment.active and (held := prefetched.peek(tp, 1)):
            return held[0].offset
        return fetched

    def wake(self) -> None:
        for waiter in self._fetcher._fetch_waiters if self._fetcher else ():
            self._fetcher._notify(waiter)
