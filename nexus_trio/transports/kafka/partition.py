"""One partition, for as long as one assignment lasts. No I/O here."""

import time
from collections import deque
from collections.abc import Iterable

import msgspec
from aiokafka import OffsetAndMetadata, TopicPartition

from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from .budget import MAX_METADATA, MESSAGE_BITS, fit, gap_bits
from .ledger import NO_HISTORY, History, Ledger, Origin
from .records import Record, deliveries_of

logger = Logger("nexus_trio.kafka")

#: A partition that has no room for this many more messages is reported as blocked.
_TRICKLE = 250


class Partition:
    """A delivery's receipt names its partition and offset, so a late one finds no new owner.

    Nothing is handed over before a commit calls it suspect, and the commit at a clean end takes
    that back. So a new owner that finds suspects knows of the crash, and of what was held.
    """

    def __init__(self, name: TopicPartition, ledger: Ledger, id_prefix: str) -> None:
        self.name = name
        self.ledger = ledger
        #: What is fetched or handed back, by offset.
        self.buffer: deque[Delivery] = deque()
        self.buffered_bytes = 0
        #: How many deliveries are not settled yet.
        self.held = 0
        #: How often some were finished.
        self.finishes = 0
        #: The last commit that the broker has confirmed.
        self.committed: tuple[int, str] | None = None
        self.owned = True
        self.delivering = True
        self._may_crash = False  # true from the first delivery until a clean end
        self._changes, self._saved_changes = 1, 0
        self._id_prefix = id_prefix
        self._awaited = deque(ledger.pending)  # left by the last owner, and not fetched yet
        self._discarded_from: int | None = None
        self._fitted = fit(ledger, None)  # the last snapshot
        self._room, self._fitted_offset = self._fitted.room, ledger.offset
        self._saved_lead = range(0)
        self._warned = False

    # From the broker

    def receive(self, records: list[Record], timestamps: bool = True) -> int:
        """Buffer those that are not finished. Returns the bytes of them all."""
        deliveries = deliveries_of(records, self, self._id_prefix, timestamps)
        size = kept = sum([delivery.size for delivery in deliveries])
        if records and records[0].offset < self.ledger.frontier:
            deliveries = [d for d in deliveries if not self.ledger.is_finished(d.receipt.offset)]
            kept = sum(delivery.size for delivery in deliveries)
        for delivery in deliveries if self._awaited else ():
            self._give_up_below(offset := delivery.receipt.offset)
            if self._awaited and self._awaited[0] == offset:
                self._awaited.popleft()
        self.buffer.extend(deliveries)
        self.buffered_bytes += kept
        self._discarded_from = None
        return size

    def reached(self, position: int) -> None:
        """The broker has nothing more for us below `position`: gaps need no finishing."""
        self._give_up_below(position)
        if not self.buffer and position > self.ledger.frontier:
            self.ledger.frontier = position
            self._changes += 1

    def adopt(self, origin: Origin) -> None:
        """The brokers have begun to tell ids, or the topic was copied to another cluster."""
        if origin not in (None, self.ledger.origin):
            self.ledger.origin = origin
            self._changes += 1

    @property
    def next_wanted(self) -> int:
        """While reading up to the frontier, the next offset that is not known to be finished."""
        return self._awaited[0] if self._awaited else self.ledger.frontier

    def discard_buffer(self) -> int:
        """Make room while it is `blocked`. Returns the offset to read from again."""
        offset: int = self.buffer[0].receipt.offset
        self._discarded_from = offset
        self.buffer.clear()
        self.buffered_bytes = 0
        return offset

    def _give_up_below(self, offset: int) -> None:
        while self._awaited and self._awaited[0] < offset:  # compacted or deleted meanwhile
            self.ledger.finish(self._awaited.popleft())
            self._changes += 1

    # To the receiver

    @property
    def blocked(self) -> bool:
        """It has a message to give, and its commit has no room for one more."""
        return self._lacks_room_for(1)

    @property
    def nearly_blocked(self) -> bool:
        """Unlike `blocked`, this holds while messages finish one by one, and each lets one in."""
        return self._lacks_room_for(_TRICKLE)

    def _lacks_room_for(self, count: int) -> bool:
        offset = self.buffer[0].receipt.offset if self.buffer else self._discarded_from
        if offset is None or not self.delivering or (gap := offset - self.ledger.frontier) < 0:
            return False
        return bool(count * MESSAGE_BITS + (gap and gap_bits(gap)) > self._room)

    def why_blocked(self) -> str:
        now, ledger = time.monotonic(), self.ledger
        waiting = sum(history.due > now for history in ledger.histories.values())
        return (
            f"partition {self.name.partition} of {self.name.topic} has filled the {MAX_METADATA:,} "
            f"bytes of Kafka's commit metadata with {len(ledger.pending):,} unfinished messages "
            f"from offset {ledger.offset} on, {waiting:,} of them waiting for a retry; it goes on "
            "as they finish, so fix what holds them up, shorten the retry delays, or add partitions"
        )

    @property
    def ready(self) -> bool:
        return bool(self.buffer) and not self.blocked

    def take(self, count: int, max_bytes: int) -> tuple[list[Delivery], int]:
        """Up to `count` messages, to hand over after a commit, and what is left of `max_bytes`."""
        taken: list[Delivery] = []
        ledger, pending, buffer = self.ledger, self.ledger.pending, self.buffer
        frontier, room, left = ledger.frontier, self._room, max_bytes
        for _ in range(min(count, len(buffer))):
            if left <= 0:
                break
            if (offset := buffer[0].receipt.offset) >= frontier:
                cost = MESSAGE_BITS
                if offset > frontier:
                    cost += gap_bits(offset - frontier)
                if cost > room:
                    break
                room -= cost
                frontier = offset + 1
            pending[offset] = delivery = buffer.popleft()
            taken.append(delivery)
            left -= delivery.size
        if ledger.histories or ledger.tail_end > ledger.frontier:
            self._add_histories(taken)
        ledger.frontier, self._room = frontier, room
        self.buffered_bytes -= max_bytes - left
        self.held += len(taken)
        self._may_crash = True
        self._changes += 1
        return taken, left

    def _add_histories(self, deliveries: list[Delivery]) -> None:
        ledger, now = self.ledger, time.monotonic()
        for delivery in deliveries:
            if ledger.frontier <= (offset := delivery.receipt.offset) < ledger.tail_end:
                ledger.record(offset, ledger.tail)
            history = ledger.histories.get(offset, NO_HISTORY)
            delivery.attempts, delivery.crashes, delivery.suspect, due = history
            delivery.delay = max(due - now, 0)

    def is_in_lead(self, taken: list[Delivery]) -> bool:
        """Whether the broker has these as suspects already, even if a commit is on its way."""
        ends = taken[0].receipt.offset, taken[-1].receipt.offset
        return all(offset in self._saved_lead and offset in self._fitted.lead for offset in ends)

    def may_hand_over(self, taken: list[Delivery]) -> bool:
        """False if these would overtake what was handed back since they were taken."""
        overtaking = self.buffer and self.buffer[0].receipt.offset < taken[-1].receipt.offset
        return self.delivering and not overtaking

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Deliver these again, with the history that was last recorded for them."""
        again = []
        for delivery in filter(self.holds, deliveries):
            self.ledger.pending[delivery.receipt.offset] = None
            again.append(msgspec.structs.replace(delivery, **_AS_FETCHED))
        self.held -= len(again)
        self._changes += 1
        if self.delivering:
            self.buffer = deque(sorted([*again, *self.buffer], key=lambda d: d.receipt.offset))
            self.buffered_bytes += sum(delivery.size for delivery in again)

    # From the receiver. Each may come twice, if the commit that followed it failed.

    def holds(self, delivery: Delivery) -> bool:
        return self.ledger.pending.get(delivery.receipt.offset) is delivery

    def finish(self, deliveries: list[Delivery]) -> None:
        pending = self.ledger.pending
        offsets = {at for d in deliveries if pending.get(at := d.receipt.offset) is d}
        self.ledger.finish(*offsets)
        self.finishes += 1
        self.held -= len(offsets)
        self._changes += len(offsets)

    def touch(self, deliveries: list[Delivery]) -> None:
        self._changes += 1

    def hand_back(self, deliveries: list[Delivery]) -> None:
        self.record((delivery, delivery.attempts) for delivery in deliveries)
        self.put_back(deliveries)

    def record(self, attempts: Iterable[tuple[Delivery, int]]) -> None:
        now = time.monotonic()
        for delivery, count in attempts:
            if self.holds(delivery):
                due = now + delivery.delay if delivery.delay > 0 else 0
                history = History(count, delivery.crashes, delivery.suspect, due)
                self.ledger.record(delivery.receipt.offset, history)
                self._changes += 1

    # Commits

    @property
    def unsaved(self) -> bool:
        return self._changes != self._saved_changes

    def snapshot(self) -> tuple[OffsetAndMetadata, int]:
        """What to commit, and what to pass to `saved` once that is done."""
        held = self.held if self._may_crash else None
        self._fitted = fitted = fit(self.ledger, held, self._fitted.precision)
        self._room, self._fitted_offset = fitted.room, self.ledger.offset
        if not fitted.lead:
            self._saved_lead = range(0)  # a commit that fails may still have been stored
        if not fitted.exact and not self._warned:
            self._warned = True
            logger.warning(
                "The counts of %d unfinished messages of %s-%d differ too much to fit a commit. "
                "Its next owner may give the newest of them more attempts, or repeat finished ones",
                len(self.ledger.pending), *self.name,
            )  # fmt: skip
        return OffsetAndMetadata(self.ledger.offset, fitted.metadata), self._changes

    def saved(self, changes: int) -> None:
        self._saved_changes, self._saved_lead = changes, self._fitted.lead
        self.committed = self._fitted_offset, self._fitted.metadata

    # The end

    def stop_delivering(self) -> None:
        self.delivering = False
        self.buffer.clear()
        self.buffered_bytes = 0
        for delivery in self.ledger.pending.values():
            if delivery is not None:
                delivery.recalled = True

    def end_cleanly(self) -> None:
        self._may_crash = False
        self._changes += 1

    def disown(self) -> None:
        self.stop_delivering()
        self.owned = False
        # Deliveries point back here, and such a cycle would keep all their bodies in memory.
        self.ledger.pending.clear()


_AS_FETCHED = {"attempts": 0, "crashes": 0, "suspect": False, "delay": 0, "recalled": False}
