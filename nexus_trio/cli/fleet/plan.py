"""When each worker is replaced. No I/O here."""

import math
from collections import deque

import attrs

from ..._util.backoff import chance
from ..running.settings import Settings

_JITTER = 0.1


def limits_for(settings: Settings, place: int, first: bool) -> Settings:
    """A worker's own limits, which are never above those that were asked for.

    The first workers get evenly spread shares of the time and message limits, so that they start
    out of step. Jitter then keeps them from drifting back into it.
    """
    count = settings.processes or 1
    if count == 1:
        return settings
    share = (count - place) / count if first else 1

    def jittered(limit: float, amount: float = _JITTER) -> float:
        return limit * chance.get().uniform(1 - amount, 1)

    limit, seconds, memory = settings.limit, settings.time_limit, settings.memory_limit
    return attrs.evolve(
        settings,
        limit=limit and math.ceil(jittered(limit * share)),
        time_limit=seconds and jittered(seconds * share),
        memory_limit=memory and math.ceil(jittered(memory, _JITTER / 2)),
    )


class Forecast:
    """How long until a growing figure reaches its limit, going by the last few readings."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._first: int | None = None
        self._readings: deque[tuple[float, int]] = deque(maxlen=10)

    def add(self, now: float, value: int) -> None:
        self._first = value if self._first is None else self._first
        self._readings.append((now, value))

    def seconds_left(self) -> float:
        if self._limit is None or self._first is None:
            return math.inf
        (then, old), (now, new) = self._readings[0], self._readings[-1]
        # A burst at the start, such as caches filling, says little about the rest.
        if new <= old or now <= then or new - self._first < (self._limit - self._first) / 10:
            return math.inf
        return (self._limit - new) / (new - old) * (now - then)
