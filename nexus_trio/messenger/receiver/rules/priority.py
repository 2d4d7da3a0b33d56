"""Strict priority among the receivers of a group: the lower the rank's number, the higher."""

import math
from collections.abc import Hashable


class Priority:
    """While a receiver has work, those below it neither fetch nor start anything."""

    def __init__(self) -> None:
        self._working: dict[Hashable, int] = {}  # their ranks
        self._highest = math.inf
        self._lowest = -math.inf  # of all, with work or without
        #: The ranks that a running handler waits on, once for each wait. They never give way.
        self.awaited: list[int | None] = []

    def add(self, rank: int) -> None:
        self._lowest = max(self._lowest, rank)

    def update(self, receiver: Hashable, rank: int, *, has_work: bool) -> bool:
        """Returns whether that changes who is outranked."""
        if has_work == (receiver in self._working):
            return False
        if has_work:
            self._working[receiver] = rank
        else:
            del self._working[receiver]
        before, self._highest = self._highest, min(self._working.values(), default=math.inf)
        return self._highest != before

    def outranks(self, rank: int | None) -> bool:
        """Whether a receiver of this rank has to wait. One with no rank never does."""
        return rank is not None and rank > self._highest and rank not in self.awaited

    def is_at_stake(self, rank: int | None) -> bool:
        """Whether this rank has to wait now, or its work could make another wait."""
        return rank is not None and (rank < self._lowest or self.outranks(rank))
