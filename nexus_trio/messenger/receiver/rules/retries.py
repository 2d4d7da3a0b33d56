"""What follows a failure, where a message waits for its next attempt, and until when."""

import heapq
import itertools
import math
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import attrs

from ...retry import RetryAfter, RetryPolicy, UnrecoverableError, root_cause
from ...transport import Abilities

T = TypeVar("T", bound=Hashable)

#: A wait of up to this long stays in memory while there is room.
SHORT_WAIT = 1.5


@attrs.frozen
class Split:
    """Run it again at once, in a batch of at most `size`, with no attempt used."""

    size: int


@attrs.frozen
class Retry:
    seconds: float
    uses_attempt: bool


@attrs.frozen
class Park:
    """That was its last attempt."""


def after_failure(
    error: BaseException, attempts: int, in_hand: int, policy: RetryPolicy
) -> Split | Retry | Park:
    """`attempts` had failed before this one, and `in_hand` messages failed together."""
    cause = root_cause(error)
    if isinstance(cause, RetryAfter):
        return Retry(cause.seconds, uses_attempt=False)
    if in_hand > 1:
        # Halve the batch until the bad message is alone. If each step costs a timeout, a recycle
        # could come first every time, so go straight to the end.
        return Split(1 if isinstance(cause, TimeoutError) else (in_hand + 1) // 2)
    wait = None if isinstance(cause, UnrecoverableError) else policy.wait_after(attempts + 1)
    return Park() if wait is None else Retry(wait, uses_attempt=True)


def pause_before(repeats: int) -> float:
    """For a message that has come straight back so many times, and would else be a busy loop."""
    return 0 if not repeats else min(0.05 * 2.0 ** min(repeats, 5), 1)


def can_wait_in_broker(abilities: Abilities, *, broker_key: bool, route_key: bool) -> bool:
    """Order wins over flow: only this worker knows of a route's key, so it must hold the lane."""
    return abilities.defers and not route_key and (abilities.keeps_order or not broker_key)


class Timetable(Generic[T]):
    """The messages that wait in memory, by the time at which each is due."""

    def __init__(self) -> None:
        self._heap: list[list[Any]] = []  # [due, tie breaker, item], with None for one removed
        self._entries: dict[T, list[Any]] = {}
        self._tie_breaker = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: object) -> bool:
        return item in self._entries

    @property
    def next_due(self) -> float:
        while self._heap and self._heap[0][2] is None:
            heapq.heappop(self._heap)
        return float(self._heap[0][0]) if self._heap else math.inf

    def add(self, item: T, due: float) -> None:
        entry = self._entries[item] = [due, next(self._tie_breaker), item]
        heapq.heappush(self._heap, entry)

    def discard(self, item: T) -> None:
        if entry := self._entries.pop(item, None):
            entry[2] = None
            if len(self._heap) > 2 * len(self._entries):
                self._heap = sorted(self._entries.values())

    def pop_due(self, now: float) -> list[T]:
        due = []
        while self._entries and self.next_due <= now:
            due.append(item := heapq.heappop(self._heap)[2])
            del self._entries[item]
        return due
