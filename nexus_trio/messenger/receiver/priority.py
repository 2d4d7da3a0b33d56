"""Strict priority among the receivers of a group: the lower the rank's number, the higher."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from ..._util.wakeup import Wakeup
from .held import RUNNING, SETTLING, Held

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

#: How long a broker may stay silent before the receivers below it stop waiting for its answer.
PATIENCE_SECONDS = 1


class Priority:
    """One receiver's rank. While a higher one has work, it neither fetches nor starts anything.

    A receiver has work while it holds a message that could start, or its broker may have more.
    What a lower one has prefetched is in mailboxes by then. Those messages decline to start, so
    the actors skip them, and they are offered again when the way is clear.
    """

    def __init__(self, dispatcher: Dispatcher, rank: int) -> None:
        self._dispatcher = dispatcher
        self._group = dispatcher.group
        self._rank = rank
        self._unstarted: set[Held] = set()  # in the line or in a mailbox
        self._deferred: dict[Held, None] = {}
        self._expects_more = self._has_work = True  # until its first fetch says otherwise
        self._fetches = 0
        self._expecting = Wakeup()
        self.outranked = False

    # The broker

    def fetched(self, *, may_have_more: bool) -> None:
        self._fetches += 1
        self.expect_more(may_have_more)

    def expect_more(self, expected: bool) -> None:
        self._expects_more = expected
        if expected:
            self._expecting.set()
        self._update()

    async def watch_broker(self) -> None:
        """A broker that answers no fetch or ack must not starve the receivers below it."""
        while True:
            while not self._expects_more:
                await self._expecting.wait()
            fetches, was_stuck = self._fetches, self._only_waits_for_broker()
            await trio.sleep(PATIENCE_SECONDS)
            if was_stuck and fetches == self._fetches and self._only_waits_for_broker():
                self.expect_more(False)

    def _only_waits_for_broker(self) -> bool:
        if self.outranked or self._unstarted:
            return False
        return not any(held.stage is RUNNING for held in self._dispatcher.held)

    def unstarted_below(self) -> int:
        """Their share of a message limit is this receiver's for the taking."""
        return sum(len(each._unstarted) for each in self._all() if each._rank > self._rank)

    # The messages

    def lined_up(self, held: Held) -> None:
        self._unstarted.add(held)
        self._update()

    def left_line(self, held: Held) -> None:
        self._unstarted.discard(held)
        if held.stage is SETTLING:
            self._deferred.pop(held, None)
        self._update()

    def defers(self, held: Held) -> bool:
        """Set the message aside if it has to give way."""
        if not self.outranked or self._holds_up_a_higher_one(held):
            return False
        self._deferred[held] = None
        self._dispatcher.set_waiting(held)
        return True

    def waits_for_key(self, held: Held) -> None:
        """Key order comes before rank, so a lower message at the front of the lane must run."""
        if held.route_key is not None:
            first = next(self._group.lanes.lane(held.route_key))
            other = first.dispatcher.priority
            if other is not None and other._rank > self._rank and first in other._deferred:
                other._resume([first])

    def _holds_up_a_higher_one(self, held: Held) -> bool:
        if held.route_key is None:
            return False
        behind = (each.dispatcher.priority for each in self._group.lanes.from_back(held.route_key))
        return any(other is not None and other._rank < self._rank for other in behind)

    def _resume(self, messages: list[Held]) -> None:
        for held in messages:
            held.unblock()
            del self._deferred[held]
        # This may be the middle of another message's step, so the timer's task offers them.
        self._dispatcher.timer.wakeup.set()
        self._dispatcher.idle_wait.cancel()  # only an empty fetch flushes the batch they begin

    # The group

    def review(self) -> None:
        """Work out anew who has to wait."""
        everyone = self._all()
        for each in everyone:
            was_outranked = each.outranked
            each.outranked = any(other._has_work and other._rank < each._rank for other in everyone)
            if was_outranked and not each.outranked:
                each._resume(list(each._deferred))

    def _update(self) -> None:
        has_work = self._expects_more or bool(self._unstarted or self._deferred)
        if has_work != self._has_work:
            self._has_work = has_work
            self.review()

    def _all(self) -> list[Priority]:
        return [each.priority for each in self._group.members if each.priority is not None]
