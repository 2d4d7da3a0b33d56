"""What happens to a broker's message when its handler fails."""

import attrs

from .._util.backoff import Backoff, require_waits
from .._util.checks import at_least
from .._util.errors import bare
from ..actors.errors import AskError
from .delays import LONGEST_WAIT, Delay, seconds_until


class UnrecoverableError(Exception):
    """Raise this to park the message at once: trying again cannot help."""


class RetryAfter(Exception):
    """Raise this to try the message again in `seconds`, without using an attempt."""

    def __init__(self, seconds: Delay) -> None:
        self.seconds = seconds_until(seconds)
        super().__init__(self.seconds)


def root_cause(error: BaseException) -> BaseException:
    """The error that says what to do next, also if a nursery or an `ask` passed it on."""
    error = bare(error)
    while isinstance(error, AskError) and error.__cause__ is not None:
        error = bare(error.__cause__)
    return error


@attrs.frozen
class RetryPolicy:
    """Try again up to `max_retries` times with growing waits, and then park the message."""

    max_retries: int = attrs.field(default=3, validator=at_least(0, whole=True))
    delay: float = attrs.field(default=1, validator=at_least(0))
    multiplier: float = attrs.field(default=2, validator=at_least(1))
    max_delay: float = attrs.field(default=60, validator=at_least(0))
    jitter: float = attrs.field(default=0.1, validator=[at_least(0), attrs.validators.le(1)])

    def __attrs_post_init__(self) -> None:
        require_waits("RetryPolicy", self.delay, self.max_delay)

    def wait_after(self, attempts: int) -> float | None:
        """The seconds to wait after so many failed attempts, or `None` if that was the last."""
        if attempts > self.max_retries:
            return None
        backoff = Backoff(self.delay, self.multiplier, self.max_delay, self.jitter)
        return min(backoff.after(attempts), LONGEST_WAIT)
