"""One partition, for as long as one assignment lasts. No I/O here."""

import bisect
from collections import deque
from collections.abc import Mapping
from typing import Any

from aiokafka import OffsetAndMetadata, TopicPartition

from ...messenger.envelope import Delivery
from .ledger import MAX_METADATA, Ledger
from .records import Headers, Record, read_headers

# How far the horizon runs ahead, so that a trickle of messages never waits for a commit.
_LEAD = 8


class Partition:
    """A delivery's receipt is its partition and its record, so a late one finds no new owner.

    Nothing is delivered at or above the committed *horizon*. A clean end takes the horizon away.
    So a new owner that finds one knows of the crash, and knows which messages to suspect.
    """

    def __init__(self, name: TopicPartition, ledger: Ledger, id_prefix: str) -> None:
        self.name = name
        self.ledger = ledger
        self.buffer: deque[Record] = deque()
        self.buffered_bytes = 0
        #: How many deliveries are not settled yet.
        self.out = 0
        self.owned = True
        self.delivering = True
        #: The ledger is close to what a commit can hold, so it must not take more.
        self.crowded = False
        self.changes, self._saved_changes = 1, 0
        self._horizon = self._saved_horizon = 0
        self._id_prefix = id_prefix
        self._returned: list[Delivery] = []  # by offset
        self._awaited = deque(ledger.pending)  # left by the last owner, and not fetched yet
        self._headers: tuple[Headers, Mapping[str, Any]] = ((), {})

    # From the broker

    def receive(self, records: list[Record]) -> None:
        if records and records[0].offset < self.ledger.frontier:
            records = [record for record in records if not self.ledger.is_finished(record.offset)]
        for record in records if self._awaited else ():
            self._give_up_below(record.offset)
            if self._awaited and self._awaited[0] == record.offset:
                self._awaited.popleft()
        self.buffer.extend(records)
        self.buffered_bytes += sum([len(record.value or b"") for record in records])

    def reached(self, position: int) -> None:
        """The broker has nothing more for us below `position`: gaps need no finishing."""
        self._give_up_below(position)
        if not self.buffer and position > self.ledger.frontier:
            self.ledger.frontier = position
            self.changes += 1

    @property
    def next_wanted(self) -> int:
        """While reading up to the frontier, the next offset that is not known to be finished."""
        return self._awaited[0] if self._awaited else self.ledger.frontier

    def _give_up_below(self, offset: int) -> None:
        while self._awaited and self._awaited[0] < offset:  # compacted or deleted meanwhile
            self.ledger.finish(self._awaited.popleft())
            self.changes += 1

    # To the receiver

    @property
    def may_grow(self) -> bool:
        """Fetching what the ledger already holds costs it nothing."""
        return self.delivering and (not self.crowded or bool(self._awaited))

    def available(self) -> int:
        if not self.delivering or not (self.buffer or self._returned):
            return 0
        # In an outage the receiver recalls by itself. Those may yet come back, and must go first.
        if self.out and any(d.recalled for d in self.ledger.pending.values() if d is not None):
            return 0
        if not self.crowded:
            return len(self._returned) + len(self.buffer)
        return len(self._returned) + sum(r.offset < self.ledger.frontier for r in self.buffer)

    def reserve(self, count: int) -> bool:
        """Move the horizon past the next `count` messages. True if that must be committed first."""
        if (fresh := count - len(self._returned)) <= 0:
            return False
        last: int = self.buffer[fresh - 1].offset
        if last + _LEAD >= self._horizon:
            self._horizon = last + _LEAD + 1
            self.changes += 1
        return last >= self._saved_horizon

    def take(self, count: int, max_bytes: int) -> tuple[list[Delivery], int]:
        """Deliver up to `count` messages. Also returns how much of `max_bytes` is left."""
        taken: list[Delivery] = []
        ledger, pending, buffer = self.ledger, self.ledger.pending, self.buffer
        while self._returned and len(taken) < count and max_bytes > 0:
            taken.append(delivery := self._returned.pop(0))
            pending[delivery.receipt[1].offset] = delivery
            max_bytes -= len(delivery.body or b"")

        room, offset = max_bytes, -1
        for _ in range(min(count - len(taken), len(buffer))):
            if max_bytes <= 0 or buffer[0].offset >= self._saved_horizon:
                break
            record = buffer.popleft()
            offset = record.offset
            if record.headers != self._headers[0]:  # most records repeat the last one's
                self._headers = (record.headers, read_headers(record.headers))
            pending[offset] = delivery = Delivery(
                f"{self._id_prefix}{offset}", record.value, self._headers[1], record.key,
                ledger.attempts.get(offset, 0), offset < ledger.suspect_below, (self, record),
            )  # fmt: skip
            taken.append(delivery)
            max_bytes -= len(record.value or b"")
        self.buffered_bytes -= room - max_bytes
        ledger.frontier = max(ledger.frontier, offset + 1)
        self.out += len(taken)
        return taken, max_bytes

    # From the receiver. Each may come twice, if the commit that followed it failed.

    def holds(self, delivery: Delivery) -> bool:
        return self.ledger.pending.get(delivery.receipt[1].offset) is delivery

    def finish(self, delivery: Delivery) -> None:
        if self.holds(delivery):
            self.ledger.finish(delivery.receipt[1].offset)
            self.out -= 1
            self.changes += 1

    def touch(self, delivery: Delivery) -> None:
        self.changes += 1

    def hand_back(self, delivery: Delivery) -> None:
        if not self.holds(delivery):
            return
        offset, d = delivery.receipt[1].offset, delivery
        self.record_attempts(delivery, delivery.attempts)
        if delivery.suspect:
            self.ledger.suspect_below = max(self.ledger.suspect_below, offset + 1)
        self.ledger.pending[offset] = None
        self.out -= 1
        again = Delivery(d.id, d.body, d.headers, d.key, d.attempts, d.suspect, d.receipt)
        bisect.insort(self._returned, again, key=lambda each: each.receipt[1].offset)

    def record_attempts(self, delivery: Delivery, attempts: int) -> None:
        if self.holds(delivery):
            offset = delivery.receipt[1].offset
            self.ledger.attempts.pop(offset, None)
            if attempts:
                self.ledger.attempts[offset] = attempts
            self.changes += 1

    # Commits

    @property
    def unsaved(self) -> bool:
        return self.changes != self._saved_changes

    def snapshot(self) -> tuple[OffsetAndMetadata, tuple[int, int]]:
        """What to commit, and what to pass to `saved` once that is done."""
        metadata = self.ledger.save(max(self.ledger.suspect_below, self._horizon))
        self.crowded = len(metadata) > MAX_METADATA // 2
        return OffsetAndMetadata(self.ledger.offset, metadata), (self.changes, self._horizon)

    def saved(self, state: tuple[int, int]) -> None:
        self._saved_changes, self._saved_horizon = state

    # The end

    def stop_delivering(self) -> None:
        self.delivering = False
        self.buffer.clear()
        self.buffered_bytes = 0
        for delivery in self.ledger.pending.values():
            if delivery is not None:
                delivery.recalled = True

    def end_cleanly(self) -> None:
        self._horizon = 0
        self.changes += 1

    def disown(self) -> None:
        self.stop_delivering()
        self.owned = False
        # Deliveries point back here, and such a cycle would keep all their records in memory.
        self._returned.clear()
        self.ledger.pending.clear()
