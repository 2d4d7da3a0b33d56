"""The rules for an actor that fails. No I/O here: `supervisor.py` acts on them."""

import enum
from collections import deque
from collections.abc import Callable

import attrs

from .._util.backoff import Backoff
from .._util.checks import at_least, positive


class Directive(enum.Enum):
    """What to do with an actor that failed."""

    RESTART = "restart"  #: Call its function again, keeping its ref and its mailbox.
    STOP = "stop"  #: End it; its parent goes on.
    ESCALATE = "escalate"  #: Raise the error in its parent.


def _restart(error: Exception) -> Directive:
    return Directive.RESTART


@attrs.frozen
class Supervision:
    """Restart up to `max_restarts` times (`None`: for ever) in `window` seconds, then escalate."""

    max_restarts: int | None = attrs.field(
        default=3, validator=at_least(0, whole=True, or_none=True)
    )
    window: float = attrs.field(default=60, validator=positive)
    backoff: Backoff = attrs.field(factory=Backoff, validator=attrs.validators.instance_of(Backoff))
    decide: Callable[[Exception], Directive] = _restart


class RestartBudget:
    """The restarts that one actor has had within its window."""

    def __init__(self, supervision: Supervision) -> None:
        self._supervision = supervision
        self._times: deque[float] = deque(maxlen=max(supervision.max_restarts or 0, 1000) + 1)

    def spend(self, now: float) -> float | None:
        """The wait before the next restart, or `None` if the budget is used up."""
        rules, times = self._supervision, self._times
        while times and times[0] <= now - rules.window:
            times.popleft()
        times.append(now)
        if rules.max_restarts is not None and len(times) > rules.max_restarts:
            return None
        return rules.backoff.after(len(times))
