"""Which offsets of a partition are finished, and how that is saved in a commit.

Kafka keeps one offset for each partition, and messages finish out of order. So the offset is the
lowest unfinished one, and the commit's metadata says the rest.
"""

import base64
import itertools
import operator
import zlib
from typing import Any, Self

import msgspec

from ..._util.errors import ConfigurationError

PREFIX = "nexus-trio/1:"
#: A broker's default `offset.metadata.max.bytes`.
MAX_METADATA = 4096


class _Saved(msgspec.Struct, array_like=True):
    """The metadata is `PREFIX` and this, as a JSON array, compressed by zlib, in base 85."""

    offset: int
    #: From `offset` on, the lengths of runs of offsets: unfinished, finished, unfinished, ...
    runs: list[int]
    #: Failed attempts, one count for each unfinished offset; or empty if there are none.
    attempts: list[int]
    #: Unfinished offsets below this may have been running when their worker died.
    suspect_below: int


class Ledger:
    """All offsets below `frontier` are finished, except those in `pending`."""

    def __init__(self, frontier: int) -> None:
        self.frontier = frontier
        #: In rising order. The values are the owner's to use.
        self.pending: dict[int, Any] = {}
        self.attempts: dict[int, int] = {}
        self.suspect_below = 0

    @property
    def offset(self) -> int:
        """The lowest unfinished offset."""
        return next(iter(self.pending), self.frontier)

    def is_finished(self, offset: int) -> bool:
        return offset < self.frontier and offset not in self.pending

    def unfinished(self, begin: int, end: int) -> int:
        """How many of the offsets from `begin` up to `end` are not finished."""
        ahead = max(end - max(self.frontier, begin), 0)
        return ahead + sum(begin <= offset < end for offset in self.pending)

    def finish(self, offset: int) -> None:
        self.pending.pop(offset, None)
        self.attempts.pop(offset, None)

    def save(self, suspect_below: int) -> str:
        """The metadata to commit with `offset`.

        If it would be too long, it leaves the highest offsets out. Those that were finished are
        then repeated by the next owner, but none is lost.
        """
        pending, frontier = list(self.pending), self.frontier
        if not pending and suspect_below <= frontier:
            return ""
        while len(metadata := self._encode(pending, frontier, suspect_below)) > MAX_METADATA:
            keep = len(pending) * 3 // 4
            pending, frontier = pending[:keep], pending[keep]
        return metadata

    def _encode(self, pending: list[int], frontier: int, suspect_below: int) -> str:
        attempts = [self.attempts.get(offset, 0) for offset in pending] if self.attempts else []
        saved = _Saved(self.offset, _runs(pending, frontier), attempts, suspect_below)
        return PREFIX + base64.b85encode(zlib.compress(msgspec.json.encode(saved), 4)).decode()

    @classmethod
    def restore(cls, offset: int, metadata: str | None) -> Self:
        """Metadata that is another program's, or was written for another offset, says nothing."""
        ledger = cls(offset)
        if not metadata or not metadata.startswith("nexus-trio/"):
            return ledger
        if not metadata.startswith(PREFIX):
            raise ConfigurationError(
                "the group's offsets were committed by a newer nexus-trio; upgrade this one"
            )
        try:
            raw = zlib.decompress(base64.b85decode(metadata.removeprefix(PREFIX)))
            saved = msgspec.json.decode(raw, type=_Saved)
        except (ValueError, zlib.error, msgspec.DecodeError):
            return ledger
        if saved.offset != offset:
            return ledger
        edges = list(itertools.accumulate(saved.runs, initial=offset))
        for begin, end in zip(edges[::2], edges[1::2], strict=False):
            ledger.pending.update(dict.fromkeys(range(begin, end)))
        ledger.frontier = edges[-1]
        ledger.attempts = {o: n for o, n in zip(ledger.pending, saved.attempts, strict=False) if n}
        ledger.suspect_below = saved.suspect_below
        return ledger


def _runs(pending: list[int], frontier: int) -> list[int]:
    if not pending:
        return []
    edges = [pending[0]]
    if pending[-1] - pending[0] >= len(pending):  # it has gaps, which is rare
        for before, after in itertools.pairwise(pending):
            if after != before + 1:
                edges += (before + 1, after)
    edges += (pending[-1] + 1, frontier)
    return list(map(operator.sub, edges[1:], edges))
