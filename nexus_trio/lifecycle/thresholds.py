"""The limits at which a worker is recycled."""

from typing import Self

import attrs
from attrs.validators import optional

from .._util.checks import at_least, positive

_count = at_least(1, whole=True, or_none=True)


@attrs.frozen
class LifecycleThresholds:
    """Limits, each off when `None`. Reaching one exactly is a breach."""

    memory_limit_bytes: int | None = attrs.field(default=None, validator=_count)
    message_limit: int | None = attrs.field(default=None, validator=_count)
    time_limit: float | None = attrs.field(default=None, validator=optional(positive))
    #: Counts failed attempts, so one message can add several.
    failure_limit: int | None = attrs.field(default=None, validator=_count)

    @classmethod
    def none(cls) -> Self:
        return cls()

    def with_memory_limit(self, bytes: int) -> Self:
        return attrs.evolve(self, memory_limit_bytes=bytes)

    def with_message_limit(self, count: int) -> Self:
        return attrs.evolve(self, message_limit=count)

    def with_time_limit(self, seconds: float) -> Self:
        return attrs.evolve(self, time_limit=seconds)

    def with_failure_limit(self, count: int) -> Self:
        return attrs.evolve(self, failure_limit=count)

    def breach(
        self, *, memory: int = 0, messages: int = 0, uptime: float = 0, failures: int = 0
    ) -> str | None:
        """The first limit that these figures reach, in words."""
        if (limit := self.memory_limit_bytes) is not None and memory >= limit:
            return f"memory {format_bytes(memory)} reached the limit of {format_bytes(limit)}"
        if (limit := self.message_limit) is not None and messages >= limit:
            return f"{messages} messages reached the limit of {limit}"
        if (seconds := self.time_limit) is not None and uptime >= seconds:
            return f"uptime {round(uptime, 3):.10g} s reached the limit of {seconds:.10g} s"
        if (limit := self.failure_limit) is not None and failures >= limit:
            return f"{failures} failures reached the limit of {limit}"
        return None


def format_bytes(size: int) -> str:
    return f"{size} bytes ({size / 2**20:.1f} MiB)" if size >= 2**20 else f"{size} bytes"
