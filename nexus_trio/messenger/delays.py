"""The ways to say when a message is due."""

import math
import time
from datetime import datetime, timedelta
from numbers import Real
from typing import TypeAlias

from .._util.errors import ConfigurationError

#: A century. A due time must be one that every broker can store.
LONGEST_WAIT = 100 * 365 * 86_400

_NUMBERS = (int, float, Real)  # the first two are quick to check

Delay: TypeAlias = float | timedelta


def seconds_until(delay: Delay, at: datetime | None = None) -> float:
    """A time in the past means now: `due - now` is often a little late."""
    if at is None and type(delay) is int and delay == 0:  # as for most sends
        return 0
    if at is not None:
        if delay:
            raise ConfigurationError("give a delay or a time `at` which it is due, not both")
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise ConfigurationError(
                f"`at` must be a datetime with a time zone, such as datetime.now(UTC), not {at!r}"
            )
        delay = at.timestamp() - time.time()
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if isinstance(seconds, bool) or not isinstance(seconds, _NUMBERS) or math.isnan(seconds):
        raise ConfigurationError(f"a delay must be seconds or a timedelta, not {delay!r}")
    if seconds > LONGEST_WAIT:
        raise ConfigurationError(f"a delay must be finite, and 100 years at most, not {delay!r}")
    return max(seconds, 0)
