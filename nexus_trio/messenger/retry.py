"""What happens to a broker's message when its handler fails."""

import attrs

from .._util.backoff import Backoff, require_waits
from .._util.checks import at_least, require
from .._util.errors import ConfigurationError, bare
from ..actors.errors import AskError

#: A century. A due time must be one that every broker can store.
LONGEST_WAIT = 100 * 365 * 86_400


class UnrecoverableError(Exception):
    """Raise this to park the message at once: trying again cannot help."""


class RetryAfter(Exception):
    """Raise this to try the message again in `seconds`, without using an attempt."""

    def __init__(self, seconds: float) -> None:
        require("seconds", seconds)
        if seconds > LONGEST_WAIT:
            raise ConfigurationError(f"seconds must be {LONGEST_WAIT:.0f} or less, not {seconds!r}")
        super().__init__(seconds)
        self.seconds = seconds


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
