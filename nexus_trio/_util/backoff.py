"""Growing waits, and the chance that spreads them."""

import random

import attrs
import trio

from .checks import at_least
from .errors import ConfigurationError

#: The source of all jitter. A simulation sets it to a seeded one for its run.
chance = trio.lowlevel.RunVar[random.Random]("chance", default=random.SystemRandom())


@attrs.frozen
class Backoff:
    """Waits that grow from `delay` to `max_delay`, each moved by up to `jitter` of itself."""

    delay: float = attrs.field(default=0.1, validator=at_least(0))
    multiplier: float = attrs.field(default=2, validator=at_least(1))
    max_delay: float = attrs.field(default=5, validator=at_least(0))
    jitter: float = attrs.field(default=0.1, validator=[at_least(0), attrs.validators.le(1)])

    def __attrs_post_init__(self) -> None:
        require_waits("Backoff", self.delay, self.max_delay)

    def after(self, failures: int) -> float:
        """The seconds to wait after the `failures`-th failure in a row."""
        try:
            wait = min(self.delay * float(self.multiplier) ** (failures - 1), self.max_delay)
        except OverflowError:
            wait = self.max_delay if self.delay else 0
        return min(wait * (1 + chance.get().uniform(-self.jitter, self.jitter)), self.max_delay)


def require_waits(name: str, delay: float, max_delay: float) -> None:
    if delay > max_delay:
        raise ConfigurationError(
            f"a delay of {delay:g} s would be cut to the max_delay of {max_delay:g} s; "
            f"raise that too: {name}(delay={delay:g}, max_delay={delay:g})"
        )
