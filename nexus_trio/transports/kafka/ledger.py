"""Which offsets of a partition are finished, and what is known of those that are not."""

import zlib
from typing import Any, NamedTuple, TypeAlias

from ...kafka._repairs import Topic

#: Checksums of the ids of a cluster and of a topic in it, if the broker tells them.
Origin: TypeAlias = tuple[int, int] | None


class History(NamedTuple):
    """What a message has been through."""

    attempts: int = 0
    crashes: int = 0
    suspect: bool = False
    #: When its retry is due, by `time.monotonic`, or 0 if it has not had to wait.
    due: float = 0


NO_HISTORY = History()


def origin_of(topic: Topic) -> Origin:
    return (zlib.crc32(topic.cluster_id.encode()), zlib.crc32(topic.id)) if topic.id else None


def was_made_anew(origin: Origin, topic: Topic) -> bool:
    """In another cluster, it is a copy that a migration has made, with the offsets to match."""
    now = origin_of(topic)
    return origin is not None and now is not None and origin[0] == now[0] and origin != now


class Ledger:
    """All offsets below `frontier` are finished, except those in `pending`."""

    def __init__(self, frontier: int, origin: Origin = None) -> None:
        #: The topic that the offsets count in. Another of the same name starts again from 0.
        self.origin = origin
        self.frontier = frontier
        #: In rising order. The value is the delivery while the receiver holds it, or else `None`.
        self.pending: dict[int, Any] = {}
        #: For those of the pending offsets that have one.
        self.histories: dict[int, History] = {}
        #: The offsets from `frontier` up to `tail_end` were in an earlier owner's hands, and its
        #: commit gave them one history, `tail`.
        self.tail_end = 0
        self.tail = NO_HISTORY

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

    def history(self, offset: int) -> History:
        """Of an unfinished offset."""
        if self.frontier <= offset < self.tail_end:
            return self.tail
        return self.histories.get(offset, NO_HISTORY)

    def record(self, offset: int, history: History) -> None:
        if history == NO_HISTORY:
            self.histories.pop(offset, None)
        else:
            self.histories[offset] = history

    def finish(self, *offsets: int) -> None:
        for known in filter(None, (self.pending, self.histories)):
            for offset in offsets:
                known.pop(offset, None)
