"""Strict priority among the receivers of a group: the earlier, the higher."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .held import Held

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Priority:
    """One receiver's rank. While a higher one has work, it neither fetches nor starts anything.

    What it has prefetched is in mailboxes by then. Those messages decline to start, so the actors
    skip them, and they are offered again when the way is clear.
    """

    def __init__(self, dispatcher: Dispatcher, rank: int | None) -> None:
        self._dispatcher = dispatcher
        self._rank = rank
        self._has_work = True  # until its first fetch says otherwise
        self._deferred: list[Held] = []
        self.outranked = False

    def set_has_work(self, has_work: bool) -> None:
        if self._rank is not None and has_work != self._has_work:
            self._has_work = has_work
            self.review()

    def defer(self, held: Held) -> None:
        self._dispatcher.set_waiting(held)
        self._deferred.append(held)
        self._dispatcher.group.advance()  # a suspect may have been waiting for it

    def review(self) -> None:
        """Work out anew who has to wait, for the whole group."""
        group = self._dispatcher.group
        all_of_them = [member.priority for member in group.members]
        busy = [each._rank for each in all_of_them if each._rank is not None and each._has_work]
        for each in all_of_them:
            each.outranked = each._rank is not None and each._rank > min(busy, default=each._rank)
            if not each.outranked:
                deferred, each._deferred = each._deferred, []
                for held in deferred:
                    held.unblock()
        group.advance()
        group.changed()
