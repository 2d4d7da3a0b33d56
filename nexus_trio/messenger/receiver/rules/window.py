"""How many messages to fetch, of which types, and how many to hand back."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...transport import Abilities
from .stages import ACKING, COUNTING, DONE, RUNNING, STANDING_BY, WAITING

# So many keep any handler fed. More would only be more to recover after a crash.
MAX_PREFETCH = 4000
#: What a pool holds beyond this many seconds of work is surplus.
SURPLUS_SECONDS = 2
# A backlog that shrinks by so many messages a second is not worth fetching past.
_FAST = 5000
# For so long after a message was found behind a keyed backlog, more are expected there.
_REACH_SECONDS = 30


class Pool:
    """The messages that are fetched for one target, or for targets that cannot be told apart.

    Its share is about a second of work, and at least one message for each slot. That second is
    measured: it is the number of messages that finished lately, each fading with a time constant
    of one second. So a slow handler holds only what it is working on, and a fast one grows its
    share with each round until it is never kept waiting.
    """

    def __init__(self, *, keyed: bool = False) -> None:
        #: Whether its route has a key, whose order holds across all such pools.
        self.keyed = keyed
        self.types: set[str] = set()
        self.slots = 0

        # The scheduler's
        #: How many of its messages are in each stage before `DONE`, and how many attempts ended.
        self.counts = [0] * (DONE + 1)
        self.finished = 0
        #: A target has refused a message.
        self.refusing = False

        # The window's
        #: The broker has more for it than it can take, so it does not count in the common fetch.
        self.backlogged = False
        #: Fetches that are owed to new messages, because retries took their room.
        self.owed = 0
        self.recent_rate = 0.0
        self._counted, self._counted_at = 0, -math.inf
        self._samples: deque[tuple[float, int]] = deque()  # of `finished`, while it is overfull

    @property
    def held(self) -> int:
        return sum(self.counts[:DONE])

    @property
    def busy(self) -> int:
        """How many of its messages take a place in the window."""
        return sum(self.counts[COUNTING : ACKING + 1])

    @property
    def extra(self) -> int:
        """How many could run now, but have no slot. It is negative if slots are free."""
        return sum(self.counts[STANDING_BY : RUNNING + 1]) - self.slots

    @property
    def is_overfull(self) -> bool:
        """Whether it has more unfinished messages than slots, counting those that wait."""
        return 0 < self.slots < sum(self.counts[WAITING : RUNNING + 1])

    def measure(self, now: float) -> None:
        fading = math.exp(self._counted_at - now)
        self.recent_rate = self.recent_rate * fading + self.finished - self._counted
        self._counted, self._counted_at = self.finished, now

    def done_while_overfull(self, now: float) -> int | None:
        """How many finished in the last `SURPLUS_SECONDS`, if far more than that wait for it.

        Call it a few times a second. Once it has given a number, it measures anew.
        """
        samples = self._samples
        if not self.is_overfull:
            samples.clear()
            return None
        samples.append((now, self.finished))
        while len(samples) > 1 and samples[1][0] <= now - SURPLUS_SECONDS:
            samples.popleft()
        done = self.finished - samples[0][1]
        if samples[0][0] > now - SURPLUS_SECONDS or self.extra + self.counts[WAITING] <= done:
            return None
        samples.clear()
        samples.append((now, self.finished))
        return done

    def surplus(self, spare: int, done: int) -> int:
        """How many of its `spare` messages, which other workers could have, to hand back."""
        spare -= max(self.slots - self.counts[RUNNING], 0)
        if spare <= done:
            return 0
        self.recent_rate = min(self.recent_rate, done / SURPLUS_SECONDS)
        return spare - done // SURPLUS_SECONDS


class Fetch(NamedTuple):
    limit: int
    #: The pools whose messages the broker is to leave out.
    skipped: Sequence[Pool] = ()
    #: The backlogged pool that it is for, or `None` if it is the common fetch.
    pool: Pool | None = None
    #: The pools whose messages go straight back, if any come.
    unwanted: Sequence[Pool] = ()


class Window:
    """Plans the fetches for all pools of one receiver. Most of the time, one fetch serves them all.

    What a backlog in one pool leads to depends on the broker. If it can skip types, that pool gets
    fetches of its own. If no other worker could take the backlog, the window reads ahead past it.
    Otherwise the others have to wait their turn.

    Keyed pools share one order, so a message for one of them that comes while another is skipped
    must go back. It has shown that there is something to reach, and the window reads ahead to it.
    """

    def __init__(self, pools: Sequence[Pool], abilities: Abilities) -> None:
        self.pools = pools
        self.keyed = [pool for pool in pools if pool.keyed]
        #: The keyed pools have their share of the caps, and the rest is kept for the others.
        self.keyed_are_capped = False
        #: Until when it reads ahead past the backlog of a keyed pool.
        self.reaches_until = -math.inf
        self._skips = abilities.skips_types
        self._gets_past = abilities.skips_types or not abilities.shares_work
        self._max_fetch = abilities.max_fetch
        self._look_ahead = 0
        self._has_had_surplus = False

    def measure(self, now: float) -> None:
        for pool in self.pools:
            pool.measure(now)

    def fetches(self, now: float, *, near_cap: bool = False) -> list[Fetch]:
        """The fetches that there is room for."""
        self.measure(now)
        self.keyed_are_capped = (
            self._skips
            and near_cap
            and any(pool.is_overfull for pool in self.keyed)
            and any(pool.slots and not pool.keyed for pool in self.pools)
        )
        fetches = []
        for pool in self._backlogged():
            if not self._skips or (pool.keyed and self.keyed_are_capped):
                pool.backlogged = pool.extra >= 0 and not pool.owed
            elif room := self._room([pool], pool.slots):
                wanted = self.keyed if pool.keyed else [pool]
                others = [each for each in self.pools if each not in wanted]
                fetches.append(Fetch(room, others, pool, unwanted=others))
        skipped = self._skipped(now)
        pools = [pool for pool in self._common() if pool not in skipped]
        slots = sum(pool.slots for pool in pools)
        if self._has_had_surplus and len([pool for pool in pools if pool.slots]) > 1:
            # One pool's idle slots would fetch the other's surplus again, so they fill by doubling.
            slots = sum(min(p.slots, 2 * p.busy + int(p.recent_rate) + 1) for p in pools)
        if slots and (room := self._room(pools, slots, reads_ahead=self._look_ahead > 0)):
            unwanted = skipped + self.keyed if any(pool.keyed for pool in skipped) else skipped
            fetches.append(Fetch(max(room, self._look_ahead), skipped, unwanted=unwanted))
        return fetches

    def fetched(
        self, fetch: Fetch, found: Collection[Pool], count: int, now: float, *, usable: bool
    ) -> None:
        """`count` messages came, for the pools in `found`.

        `usable` says whether any of them took a place in the common window.
        """
        for pool in self.pools:
            if pool not in fetch.skipped:
                pool.owed = 0
                if pool in found and pool in fetch.unwanted:
                    self.reaches_until = now + _REACH_SECONDS
        if fetch.pool is not None:
            fetch.pool.backlogged = fetch.pool in found if fetch.pool.keyed else count > 0
        else:
            self._look_ahead = 0 if usable else min(2 * count, self._max_fetch)

    def retry_is_due(self, pool: Pool) -> None:
        """Retries that always fill the slots would else keep new messages out for good."""
        pool.owed += pool.extra >= 0

    @property
    def common_busy(self) -> int:
        return sum(pool.busy for pool in self._common())

    @property
    def is_held_up(self) -> bool:
        """Whether one pool's backlog is in the way of the others."""
        return not self._gets_past and any(pool.backlogged for pool in self.pools)

    def in_the_way(self) -> list[Pool]:
        """The pools that are full while another has a free slot."""
        common = [pool for pool in self.pools if pool.slots and not pool.backlogged]
        full = [pool for pool in common if pool.extra >= 0 or pool.refusing]
        if len(full) == len(common):
            return []
        return [pool for pool in full if pool.recent_rate < _FAST]

    def overflowed(self, pool: Pool) -> None:
        """It holds more than its share."""
        pool.backlogged = any(each.slots for each in self.pools if each is not pool)

    def hands_back(self, pool: Pool) -> None:
        """Its surplus goes back to the broker."""
        self._has_had_surplus = True
        self.overflowed(pool)

    def _room(self, pools: Sequence[Pool], slots: int, *, reads_ahead: bool = False) -> int:
        """It `reads_ahead` if the last fetch brought nothing that could run."""
        if any(pool.refusing for pool in pools):
            return 0
        busy = sum(pool.busy for pool in pools)
        # A call that takes a second or more can wait for its fetch.
        ahead = sum(max(int(pool.recent_rate) - pool.slots, 0) for pool in pools)
        prefetch = min(ahead, MAX_PREFETCH)
        if reads_ahead:  # only a free slot is a reason to hold even more that cannot run
            prefetch = max(prefetch - sum(pool.counts[WAITING] for pool in pools), 0)
        room = slots + prefetch - busy
        # Let a gap open before filling it, or every fetch would be for one message.
        if room < max(min(prefetch // 2, self._max_fetch), 1):
            room = 0
        return min(max(room, sum(pool.owed for pool in pools)), self._max_fetch)

    def _skipped(self, now: float) -> list[Pool]:
        if not self._skips:
            return []
        skipped = [pool for pool in self._backlogged() if not pool.keyed]
        keyed = [pool for pool in self.keyed if pool.backlogged or self.keyed_are_capped]
        return skipped if now < self.reaches_until and keyed != self.keyed else skipped + keyed

    def _common(self) -> list[Pool]:
        return [pool for pool in self.pools if not (pool.backlogged and self._gets_past)]

    def _backlogged(self) -> list[Pool]:
        return [pool for pool in self.pools if pool.backlogged]


def types_of(pools: Collection[Pool]) -> set[str]:
    return {name for pool in pools for name in pool.types}
