"""When a cron expression falls due in a time zone."""

import math
from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from .._util.errors import ConfigurationError


class Cron:
    """Times are seconds since the epoch, as a `datetime` in a repeated hour compares by its digits.

    The library minds clock changes only if it has five fields, so the seconds are added here.
    """

    def __init__(self, expression: str, tz: str) -> None:
        self.expression = expression
        try:
            self.zone = ZoneInfo(tz)
        except (KeyError, ValueError, TypeError, OSError):
            raise ConfigurationError(f"{tz!r} is no time zone, such as 'Europe/Paris'") from None
        try:
            next(parsed := CronSim(expression, datetime.now(self.zone)))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise ConfigurationError(
                f"{expression!r} is no cron expression, such as '0 2 * * *': "
                f"{str(error) or 'it never falls due'}"
            ) from None
        self._five_fields = " ".join(expression.split()[-5:])
        self._seconds = sorted(parsed.seconds)

    def after(self, moment: float) -> float:
        times = (minute + each for minute in self._minutes(moment - 60) for each in self._seconds)
        return next((due for due in times if due > moment), math.inf)

    def latest(self, moment: float) -> float:
        """At `moment` or before."""
        earlier = (minute + self._seconds[0] for minute in self._minutes(moment, reverse=True))
        due = next((each for each in earlier if each <= moment), -math.inf)
        while math.isfinite(due) and (later := self.after(due)) <= moment:
            due = later  # going back, the library passes over a time that a clock change moved
        return due

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, self.zone)

    def _minutes(self, start: float, *, reverse: bool = False) -> Iterator[float]:
        return (each.timestamp() for each in CronSim(self._five_fields, self.local(start), reverse))
