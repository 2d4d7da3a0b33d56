"""The queue behind `memory://`: its order, delays and leases. Nothing here waits."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator

import attrs
import trio

from ..._util.wakeup import Wakeup
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedMessage


@attrs.define(eq=False)
class Entry:
    id: int
    message: Outgoing
    attempts: int = 0
    suspect: bool = False
    holder: Delivery | None = None
    expires: float = math.inf


class MemoryBroker:
    """The queue itself. Transports share one if it is given as their option `broker`.

    Of the messages with one key, only the first is ever ready. Whoever leases it may take those
    behind it too, so a key is with one worker at a time.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.leased: dict[int, Entry] = {}
        self.delayed: list[tuple[float, int, Outgoing]] = []  # a heap
        self.failed: dict[str, FailedMessage] = {}
        self.news = Wakeup()
        self._ready: list[int] = []  # a heap
        self._by_key: dict[bytes, OrderedDict[int, Entry]] = {}
        self._next_expiry = math.inf  # or earlier
        self._ids = itertools.count(1)

    def add(self, message: Outgoing, delay: float = 0) -> None:
        id = next(self._ids)
        if delay:
            heapq.heappush(self.delayed, (trio.current_time() + delay, id, message))
            self.news.set()
            return
        entry = self.entries[id] = Entry(id, message)
        if message.key is not None:
            self._by_key.setdefault(message.key, OrderedDict())[id] = entry
        self._offer(entry)

    def take(self, limit: int, max_bytes: int, expires: float) -> list[Delivery]:
        taken: list[Entry] = []
        while self._ready and len(taken) < limit and max_bytes > 0:
            taken.append(self.entries[heapq.heappop(self._ready)])
            max_bytes -= len(taken[-1].message.body or b"")
        keys = [entry.message.key for entry in taken if entry.message.key is not None]
        share = math.ceil(max(limit - len(taken), 0) / (len(keys) or 1))
        behind = [entry for key in keys for entry in self._behind_first(key, share)]
        for entry in sorted(behind, key=lambda e: e.id):
            if len(taken) >= limit or max_bytes <= 0:
                break
            taken.append(entry)
            max_bytes -= len(entry.message.body or b"")
        return [self._lease(entry, expires) for entry in sorted(taken, key=lambda e: e.id)]

    def hand_back(self, entry: Entry) -> None:
        entry.holder = None
        del self.leased[entry.id]
        self._offer(entry)

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.id], self.leased[entry.id]
        if (key := entry.message.key) is not None:
            line = self._by_key[key]
            was_first = next(iter(line)) == entry.id
            del line[entry.id]
            if not line:
                del self._by_key[key]
            elif was_first and (successor := next(iter(line.values()))).holder is None:
                self._offer(successor)

    def catch_up(self) -> float:
        """Act on the delays and leases that have run out. Returns when the next may."""
        now = trio.current_time()
        while self.delayed and self.delayed[0][0] <= now:
            self.add(heapq.heappop(self.delayed)[2])
        if self._next_expiry <= now:
            for entry in [entry for entry in self.leased.values() if entry.expires <= now]:
                entry.suspect = True
                self.hand_back(entry)
            self._next_expiry = min((e.expires for e in self.leased.values()), default=math.inf)
        return min(self._next_expiry, self.delayed[0][0] if self.delayed else math.inf)

    def has_ready(self) -> bool:
        return bool(self._ready)

    def _behind_first(self, key: bytes, count: int) -> Iterator[Entry]:
        line = itertools.islice(self._by_key[key].values(), 1, 1 + count)
        return itertools.takewhile(lambda entry: entry.holder is None, line)

    def _lease(self, entry: Entry, expires: float) -> Delivery:
        message = entry.message
        entry.holder = Delivery(
            entry.id, message.body, dict(message.headers), message.key, entry.attempts,
            entry.suspect,
        )  # fmt: skip
        entry.expires = expires
        self.leased[entry.id] = entry
        self._next_expiry = min(self._next_expiry, expires)
        return entry.holder

    def _offer(self, entry: Entry) -> None:
        key = entry.message.key
        if key is None or next(iter(self._by_key[key])) == entry.id:
            heapq.heappush(self._ready, entry.id)
            self.news.set()
