"""How many messages to fetch, of which types, and how many to hand back."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...transport import Abilities
from .stages import ACKING, COUNTING, DONE, PAUSED, RUNNING

MAX_FETCH = 1000
# Four fetches ahead keep any handler fed. More would only be more to recover after a crash.
MAX_PREFETCH = 4 * MAX_FETCH
#: What a pool holds beyond this many seconds of work is surplus.
SURPLUS_SECONDS = 2
# A backlog that shrinks by so many messages a second is not worth fetching past.
_FAST = 5000


class Pool:
    """The messages that are fetched for one target, or for targets that cannot be told apart.

    Its share is one message for each slot, plus about a second of work. That second is measured:
    it is the number of messages that finished lately, each fading with a time constant of one
    second. So a slow handler holds only what it is working on, and a fast one doubles its share
    with each round until it is never kept waiting.
    """

    def __init__(self) -> None:
        #: How many of its messages are in each stage, and how many attempts have ended so far.
        self.counts = [0] * (DONE + 1)
        self.finished = 0
        self.types: set[str] = set()
        self.slots = 0
        #: A target has refused a message.
        self.refusing = False
        #: The broker has more for it than it can take, so it is left out of the common fetch.
        self.backlogged = False
        self.lately = 0.0
        self._counted, self._counted_at = 0, -math.inf
        self._samples: deque[tuple[float, int]] = deque()  # of `finished`, while it holds extra

    @property
    def busy(self) -> int:
        """How many of its messages take a place in the window."""
        return sum(self.counts[COUNTING : ACKING + 1])

    @property
    def extra(self) -> int:
        """How many could run now, but have no slot. It is negative if slots are free."""
        return sum(self.counts[PAUSED : RUNNING + 1]) - self.slots

    def measure(self, now: float) -> None:
        fading = math.exp(self._counted_at - now)
        self.lately = self.lately * fading + self.finished - self._counted
        self._counted, self._counted_at = self.finished, now

    def surplus(self, now: float) -> int:
        """How many to hand back. Call it a few times a second, for as long as it holds extra."""
        samples = self._samples
        if self.extra <= 0 or not self.slots:
            samples.clear()
            return 0
        samples.append((now, self.finished))
        while len(samples) > 1 and samples[1][0] <= now - SURPLUS_SECONDS:
            samples.popleft()
        done = self.finished - samples[0][1]
        if samples[0][0] > now - SURPLUS_SECONDS or self.extra <= done:
            return 0
        self.lately = min(self.lately, done / SURPLUS_SECONDS)
        return self.extra - done // SURPLUS_SECONDS


class Fetch(NamedTuple):
    limit: int
    #: The pools whose messages the broker is to leave out.
    passed: Sequence[Pool] = ()
    #: The backlogged pool that it is for, or `None` if it is the common fetch.
    pool: Pool | None = None


class Window:
    """Plans the fetches for all pools of one receiver. Most of the time, one fetch serves them all.

    What a backlog in one pool leads to depends on the broker. If it can skip types, that pool gets
    fetches of its own. If no other worker could take the backlog, the window reads ahead past it.
    Otherwise the others have to wait their turn.
    """

    def __init__(self, pools: Sequence[Pool], abilities: Abilities) -> None:
        self.pools = pools
        self._skips = abilities.skips_types
        self._gets_past = abilities.skips_types or not abilities.shares_work
        self._look_ahead = 0

    def measure(self, now: float) -> None:
        for pool in self.pools:
            pool.measure(now)

    def fetches(self, now: float) -> list[Fetch]:
        """The fetches that there is room for."""
        self.measure(now)
        fetches = []
        for pool in self._backlogged():
            if not self._skips:
                pool.backlogged = pool.extra >= 0
            elif room := _room([pool], pool.slots):
                fetches.append(Fetch(room, [each for each in self.pools if each is not pool], pool))
        backlogged = self._backlogged()
        pools = [pool for pool in self.pools if not (pool.backlogged and self._gets_past)]
        slots = sum(pool.slots for pool in pools)
        if self.is_held_up:  # idle slots would only fetch more of the backlog
            slots = sum(min(p.slots, p.busy + int(p.lately) + 1) for p in pools)
        if slots and (room := _room(pools, slots)):
            fetches.append(Fetch(max(room, self._look_ahead), backlogged if self._skips else ()))
        return fetches

    def fetched(self, fetch: Fetch, count: int, *, usable: bool) -> None:
        """`usable` says whether any of the `count` messages took a place in the common window."""
        if fetch.pool is not None:
            fetch.pool.backlogged = count > 0
        else:
            self._look_ahead = 0 if usable else min(2 * count, MAX_FETCH)

    @property
    def common_busy(self) -> int:
        return sum(pool.busy for pool in self.pools if not (pool.backlogged and self._gets_past))

    @property
    def is_held_up(self) -> bool:
        """Whether one pool's backlog is in the way of the others."""
        return not self._gets_past and any(pool.backlogged for pool in self.pools)

    def in_the_way(self) -> list[Pool]:
        """The pools to fetch past: they are full, and another has a free slot."""
        common = [pool for pool in self.pools if pool.slots and not pool.backlogged]
        full = [pool for pool in common if pool.extra >= 0 or pool.refusing]
        if not self._gets_past or len(full) == len(common):
            return []
        return [pool for pool in full if pool.lately < _FAST]

    def holds_extra(self) -> bool:
        return any(pool.slots and pool.extra > 0 for pool in self.pools)

    def overflowed(self, pool: Pool) -> None:
        """It holds more than its share."""
        pool.backlogged = any(each.slots for each in self.pools if each is not pool)

    def _backlogged(self) -> list[Pool]:
        return [pool for pool in self.pools if pool.backlogged]


def types_of(pools: Collection[Pool]) -> set[str]:
    return {name for pool in pools for name in pool.types}


def _room(pools: Sequence[Pool], slots: int) -> int:
    if any(pool.refusing for pool in pools):
        return 0
    prefetch = min(int(sum(pool.lately for pool in pools) - 0.5), MAX_PREFETCH)
    room = slots + prefetch - sum(pool.busy for pool in pools)
    # Let a gap open before filling it, or every fetch would be for one message.
    return min(room, MAX_FETCH) if room >= max(min(prefetch // 2, MAX_FETCH), 1) else 0
