"""Key order: one lane for each key that is in use, so that a slow key delays only itself."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class Keyed(Protocol):
    keys: tuple[Hashable, ...]


T = TypeVar("T", bound=Keyed)


class Lanes(Generic[T]):
    """An item may run when it is first in the lane of each of its keys.

    It joins all of them at once, so no two items can ever wait for each other.
    """

    def __init__(self) -> None:
        self._lanes: dict[Hashable, OrderedDict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._lanes)

    def join(self, item: T) -> int:
        """Go to the back of its lanes. Returns in how many of them it has to wait."""
        waits = 0
        for key in item.keys:
            if (lane := self._lanes.get(key)) is None:
                lane = self._lanes[key] = OrderedDict()
            else:
                waits += 1
            lane[item] = None
        return waits

    def leave(self, item: T) -> list[T]:
        """Leave its lanes. Returns the items that this brings to the front of one."""
        successors = []
        for key in item.keys:
            if len(lane := self._lanes[key]) == 1:
                del self._lanes[key]
                continue
            was_first = next(iter(lane)) is item
            del lane[item]
            if was_first:
                successors.append(next(iter(lane)))
        return successors

    def first(self, key: Hashable) -> T:
        return next(iter(self._lanes[key]))

    def is_behind(self, item: T) -> bool:
        return any(self.first(key) is not item for key in item.keys)

    def from_back(self, key: Hashable) -> Iterator[T]:
        return reversed(self._lanes[key])

    def in_step(self, keys: Iterable[Hashable]) -> Iterator[T]:
        """The items at the front of these lanes, for as long as all have the same ones."""
        for row in zip(*(self._lanes[key] for key in keys), strict=False):
            if row[0] is not row[-1]:
                return
            yield row[0]

    def with_followers(self, items: Iterable[T], counts: Callable[[T], bool]) -> list[T]:
        """`items`, and then those that would overtake one of them if it left.

        Only followers that `counts` are included, with their own. Each lane is walked once.
        """
        found = dict.fromkeys(items)
        walks: dict[Hashable, tuple[Iterator[T], set[T]]] = {}
        for item in (work := [each for each in found if each.keys]):  # it grows meanwhile
            for key in item.keys:
                if key not in walks:
                    walks[key] = (self.from_back(key), set())
                from_back, passed = walks[key]
                followers = []
                while item not in passed:
                    passed.add(each := next(from_back))
                    if each not in found and counts(each):
                        followers.append(each)
                found.update(dict.fromkeys(reversed(followers)))
                work += followers
        return list(found)
