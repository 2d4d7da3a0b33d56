"""Where a worker's searches start. `sql/looking.sql` says why, and moves them on."""

from collections.abc import Collection

import attrs

#: After so long a search starts from the beginning, and finds what somebody changed by hand.
LIFE_SECONDS = 60
# That walks through every dead row, so it is given at most a hundredth of the time.
_LIFE_PER_SECOND_SPENT = 100
_MOST = 64


@attrs.define
class _Bookmark:
    text: str
    ends: float


class Bookmarks:
    """One for each set of skipped types, since a search passes over the messages of those."""

    def __init__(self) -> None:
        self._by_skip: dict[frozenset[str], _Bookmark] = {}

    def find(self, skip: Collection[str], now: float) -> str | None:
        self._by_skip = {key: each for key, each in self._by_skip.items() if now < each.ends}
        found = self._by_skip.get(frozenset(skip))
        return None if found is None else found.text

    def keep(self, skip: Collection[str], text: str, began: float, now: float) -> None:
        if found := self._by_skip.get(frozenset(skip)):
            found.text = text
            return
        if len(self._by_skip) >= _MOST:
            del self._by_skip[next(iter(self._by_skip))]
        life = max(LIFE_SECONDS, (now - began) * _LIFE_PER_SECOND_SPENT)
        self._by_skip[frozenset(skip)] = _Bookmark(text, now + life)
