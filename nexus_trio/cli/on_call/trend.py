"""Which way a backlog is going."""

from collections import deque

from ..._util.logs import duration

_BARS = "▁▂▃▄▅▆▇█"
_SAMPLES = 20
#: The rate goes by this many of the latest samples, so that it follows a change but does not jump.
_RATE_SAMPLES = 6


class Trend:
    def __init__(self) -> None:
        self._samples = deque[tuple[float, int]](maxlen=_SAMPLES)

    def add(self, now: float, ready: int) -> None:
        self._samples.append((now, ready))

    @property
    def rate(self) -> float | None:
        """By how many messages a second it grows: what is sent, less what is taken."""
        recent = list(self._samples)[-_RATE_SAMPLES:]
        if len(recent) < 2:
            return None
        (then, before), (now, ready) = recent[0], recent[-1]
        return (ready - before) / (now - then)

    def rate_in_words(self) -> str:
        return "" if (rate := self.rate) is None else f"{rate:+,.{1 if abs(rate) < 10 else 0}f}/s"

    def time_to_drain(self) -> str:
        if (rate := self.rate) is None or not (ready := self._samples[-1][1]):
            return "-"
        return duration(round(ready / -rate)) if rate < 0 else "never"

    def sparkline(self) -> str:
        """From its lowest to its highest, so that a small change in a large backlog shows."""
        counts = [ready for _, ready in self._samples]
        low, span = min(counts, default=0), max(counts, default=0) - min(counts, default=0)
        return "".join(_BARS[round((n - low) / (span or 1) * (len(_BARS) - 1))] for n in counts)
