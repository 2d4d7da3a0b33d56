"""Key order: one lane for each key that is in use, so that a slow key delays only itself."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Lanes(Generic[T]):
    """Only the first item in a lane may run."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, OrderedDict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._lanes)

    def join(self, key: Hashable, item: T) -> bool:
        """Go to the back of the lane. True if that is also its front."""
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = OrderedDict()
        lane[item] = None
        return len(lane) == 1

    def lane(self, key: Hashable) -> Iterator[T]:
        return iter(self._lanes[key])

    def from_back(self, key: Hashable) -> Iterator[T]:
        return reversed(self._lanes[key])

    def leave(self, key: Hashable, item: T) -> T | None:
        """Leave the lane. Returns the item that this brings to the front, if any."""
        lane = self._lanes[key]
        if len(lane) == 1:
            del self._lanes[key]
            return None
        was_first = next(iter(lane)) is item
        del lane[item]
        return next(iter(lane)) if was_first else None

    def first(self, key: Hashable) -> T:
        return next(iter(self._lanes[key]))

    def behind(self, key: Hashable, item: T) -> list[T]:
        """What follows `item` in its lane, in order."""
        from_back = itertools.takewhile(lambda each: each is not item, reversed(self._lanes[key]))
        return list(from_back)[::-1]
