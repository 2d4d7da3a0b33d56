"""What a receiver knows of its broker's queue, between one round of fetches and the next."""

import math

import trio

from .rules.window import Fetch


class Supply:
    def __init__(self) -> None:
        #: The broker may have more, so receivers of a lower rank must wait.
        self.expects_more = True
        #: The last fetch found nothing, and nothing has been handed back or let go since it began.
        self.ran_dry = False
        self.outdated = False
        #: Goes around the wait for news. Cancelling it during the round skips that wait.
        self.idle_wait = trio.CancelScope()
        self._awaits_room = False

    # From the fetcher

    def begin_round(self, fetches: list[Fetch], *, is_held_up: bool) -> None:
        self.idle_wait = trio.CancelScope()
        self._awaits_room = is_held_up or any(fetch.skipped for fetch in fetches)
        self.outdated = False

    def answered(self, fetch: Fetch, *, found: bool) -> bool:
        """Returns whether to expect more."""
        self.ran_dry = not (found or self.outdated or fetch.skipped)
        passed_over_work = fetch.pool is not None or any(pool.backlogged for pool in fetch.skipped)
        return found or self.outdated or passed_over_work

    # From the scheduler

    def may_have_more(self) -> None:
        """A message was handed back, or one was settled whose key kept others in the broker."""
        self.outdated, self.ran_dry = True, False

    def room_changed(self) -> None:
        """No news comes of a skipped type or of a backlog's end, so room must end the wait."""
        if self._awaits_room:
            self.look_again()

    def holds_nothing(self) -> None:
        """The wait for news need not end for a review, since there is nothing to review."""
        self.idle_wait.deadline = math.inf

    def look_again(self) -> None:
        self.idle_wait.cancel()
