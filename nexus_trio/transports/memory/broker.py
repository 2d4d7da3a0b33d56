"""The queue behind `memory://`: its order, delays and leases. Nothing here waits."""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence

import attrs
import trio

from ..._bridge.postbox import Postbox
from ..._util.wakeup import Wakeup
from ...messenger.envelope import Delivery, Outgoing, size_of
from ...messenger.failed import FailedMessage
from .state import MemoryState


@attrs.define(eq=False)
class Entry:
    id: int
    message: Outgoing
    type_name: str | None
    size: int
    #: Its order among the ready messages.
    place: int
    attempts: int = 0
    suspect: bool = False
    crashes: int = 0
    #: When its retry is due. Only if it is `deferred` does it wait for that here.
    due: float = -math.inf
    deferred: bool = False
    holder: Delivery | None = None
    expires: float = math.inf
    added: float = attrs.Factory(trio.current_time)

    def store(self, delivery: Delivery, attempts: int) -> None:
        self.attempts, self.crashes = attempts, delivery.crashes
        self.due = trio.current_time() + delivery.delay if delivery.delay > 0 else -math.inf

    @property
    def is_free(self) -> bool:
        return self.holder is None and not self.deferred


class MemoryBroker:
    """The queue itself. Transports share one if it is given as their option `broker`.

    Of the messages with one key, only the first is ever ready. Whoever leases it may take those
    behind it too, so a key is with one worker at a time.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.leased: dict[int, Entry] = {}
        self.delayed: list[tuple[float, int, Outgoing]] = []  # a heap
        self.deferred: list[tuple[float, int]] = []  # a heap
        self.failed: dict[str, FailedMessage] = {}
        self.news = Wakeup()
        #: What other threads have sent, each batch with its delay, and Trio has yet to add.
        self.posted: deque[tuple[Sequence[Outgoing], float]] = deque()
        #: Wakes the run of Trio that last waited for news, when another thread sends.
        self.postbox: Postbox | None = None
        self.state = MemoryState(self.post)
        self._ready: dict[str | None, list[tuple[int, int]]] = {}  # by type, heaps of (place, id)
        self._by_key: dict[bytes, OrderedDict[int, Entry]] = {}
        self._next_expiry = math.inf  # or earlier
        self._ids = itertools.count(1)
        self._places = itertools.count()

    def add(self, message: Outgoing, delay: float = 0) -> None:
        id = next(self._ids)
        if delay:
            heapq.heappush(self.delayed, (trio.current_time() + delay, id, message))
            self.news.set()
            return
        size = size_of(message.body, message.headers, message.key)
        entry = self.entries[id] = Entry(id, message, type_of(message), size, next(self._places))
        if message.key is not None:
            self._by_key.setdefault(message.key, OrderedDict())[id] = entry
        self._offer(entry)

    def post(self, batch: Sequence[Outgoing], delay: float) -> None:
        """Add messages from any thread. It never waits for Trio, which may wait for the caller."""
        self.posted.append((batch, delay))
        if self.postbox is not None:
            self.postbox.post(self.catch_up)

    def take(
        self, limit: int, max_bytes: int, expires: float, skip: Collection[str] = ()
    ) -> list[Delivery]:
        taken: list[Entry] = []
        oldest_first = self._pop_ready(skip)
        while len(taken) < limit and max_bytes > 0 and (first := next(oldest_first, None)):
            taken.append(first)
            max_bytes -= first.size
        keys = [entry.message.key for entry in taken if entry.message.key is not None]
        share = math.ceil(max(limit - len(taken), 0) / (len(keys) or 1))
        behind = [entry for key in keys for entry in self._behind_first(key, share, skip)]
        for entry in sorted(behind, key=lambda e: e.id):
            if len(taken) >= limit or max_bytes <= 0:
                break
            taken.append(entry)
            max_bytes -= entry.size
        now = trio.current_time()
        return [self._lease(entry, now, expires) for entry in sorted(taken, key=lambda e: e.id)]

    def hand_back(self, entry: Entry) -> None:
        entry.holder = None
        del self.leased[entry.id]
        self._offer(entry)

    def defer(self, entry: Entry) -> None:
        entry.holder, entry.deferred = None, True
        del self.leased[entry.id]
        heapq.heappush(self.deferred, (entry.due, entry.id))
        self.news.set()

    def remove(self, entry: Entry) -> None:
        del self.leased[entry.id]
        self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry.id]
        if (key := entry.message.key) is not None:
            line = self._by_key[key]
            was_first = next(iter(line)) == entry.id
            del line[entry.id]
            if not line:
                del self._by_key[key]
            elif was_first and (successor := next(iter(line.values()))).is_free:
                self._offer(successor)

    def catch_up(self) -> float:
        """Act on posts, and on delays and leases that have run out. Returns when the next may."""
        now = trio.current_time()
        while self.posted:
            batch, delay = self.posted.popleft()
            for message in batch:
                self.add(message, delay)
        while self.delayed and self.delayed[0][0] <= now:
            self.add(heapq.heappop(self.delayed)[2])
        while self.deferred and self.deferred[0][0] <= now:
            entry = self.entries[heapq.heappop(self.deferred)[1]]
            entry.deferred, entry.place = False, next(self._places)
            self._offer(entry)
        if self._next_expiry <= now:
            for entry in [entry for entry in self.leased.values() if entry.expires <= now]:
                entry.suspect = True
                self.hand_back(entry)
            self._next_expiry = min((e.expires for e in self.leased.values()), default=math.inf)
        dues = (heap[0][0] for heap in (self.delayed, self.deferred) if heap)
        return min(self._next_expiry, *dues, math.inf)

    def purge(self, type: str | None) -> int:
        unwanted = {
            entry.id: entry
            for entry in self.entries.values()
            if entry.holder is None and type in (None, entry.type_name)
        }
        for entry in reversed(unwanted.values()):  # from the back, so that none of them is offered
            self._forget(entry)
        ready = {
            name: [e for e in ids if e[1] not in unwanted] for name, ids in self._ready.items()
        }
        self._ready = {name: sorted(ids) for name, ids in ready.items() if ids}
        self.deferred = sorted(each for each in self.deferred if each[1] not in unwanted)
        delayed = self.delayed
        self.delayed = sorted(e for e in delayed if type not in (None, type_of(e[2])))
        return len(unwanted) + len(delayed) - len(self.delayed)

    def has_ready(self, skip: Collection[str] = ()) -> bool:
        return any(name not in skip for name in self._ready)

    def _pop_ready(self, skip: Collection[str]) -> Iterator[Entry]:
        fronts = [(ids[0], name) for name, ids in self._ready.items() if name not in skip]
        heapq.heapify(fronts)
        while fronts:
            (_, id), name = heapq.heappop(fronts)
            heapq.heappop(ids := self._ready[name])
            if ids:
                heapq.heappush(fronts, (ids[0], name))
            else:
                del self._ready[name]
            yield self.entries[id]

    def _behind_first(self, key: bytes, count: int, skip: Collection[str]) -> Iterator[Entry]:
        line = itertools.islice(self._by_key[key].values(), 1, 1 + count)
        return itertools.takewhile(lambda e: e.is_free and e.type_name not in skip, line)

    def _lease(self, entry: Entry, now: float, expires: float) -> Delivery:
        message = entry.message
        entry.holder = Delivery(
            entry.id, message.body, dict(message.headers), message.key, entry.attempts,
            entry.suspect, message_id=message.message_id, sent_at=message.sent_at,
            size=entry.size, crashes=entry.crashes, delay=max(entry.due - now, 0),
        )  # fmt: skip
        entry.expires = expires
        self.leased[entry.id] = entry
        self._next_expiry = min(self._next_expiry, expires)
        return entry.holder

    def _offer(self, entry: Entry) -> None:
        key = entry.message.key
        if key is None or next(iter(self._by_key[key])) == entry.id:
            heapq.heappush(self._ready.setdefault(entry.type_name, []), (entry.place, entry.id))
            self.news.set()


def type_of(message: Outgoing) -> str | None:
    return name if isinstance(name := message.headers.get("type"), str) else None
