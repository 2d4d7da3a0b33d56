"""How many messages to fetch."""

import math

MAX_FETCH = 1000
# Four fetches ahead keep any handler fed. More would only be more to recover after a crash.
MAX_PREFETCH = 4 * MAX_FETCH


class Window:
    """One message for each handler slot, plus about a second of work.

    That second is measured, not guessed: it is the number of messages that finished lately, each
    fading with a time constant of one second. So a slow worker holds only what it is working on,
    and a fast one doubles its batch with each round until it is never kept waiting.
    """

    def __init__(self) -> None:
        self._finished = 0.0
        self._at = -math.inf

    def finished(self, count: int, now: float) -> None:
        self._finished = self._lately(now) + count
        self._at = now

    def room(self, slots: int, busy: int, now: float) -> int:
        """How many to fetch now, when `busy` messages are running or next in line."""
        prefetch = min(int(self._lately(now) - 0.5), MAX_PREFETCH)
        room = slots + prefetch - busy
        # Let a gap open before filling it, or every fetch would be for one message.
        return min(room, MAX_FETCH) if room >= min(prefetch // 2, MAX_FETCH) else 0

    def _lately(self, now: float) -> float:
        return self._finished * math.exp(self._at - now)
