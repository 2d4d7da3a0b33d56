"""What a receiver tells the `events` callable about messages."""

from typing import Any

import attrs

from .envelope import Envelope


@attrs.frozen
class MessageConsumed:
    """The message was handled, and the broker has the ack."""

    message: Any
    target_path: str


@attrs.frozen
class MessageRejected:
    """The message was unroutable or undecodable, and is in the failed store."""

    message: Any


@attrs.frozen
class MessageDeadLettered:
    """The message was unroutable, went to dead letters, and was acked."""

    message: Any


@attrs.frozen
class MessageRetried:
    """An attempt failed with `error`, and the next is due in `delay` seconds."""

    message: Any
    error: BaseException
    attempts: int
    delay: float
    envelope: Envelope | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def exception(self) -> BaseException:
        """`error`, under the name that `MessageParked` has for it."""
        return self.error


@attrs.frozen
class MessageParked:
    """The message's last attempt failed, and it is in the failed store."""

    message: Any
    error: str
    attempts: int
    #: `None` if the process died instead of raising.
    exception: BaseException | None = attrs.field(default=None, eq=False, repr=False)
    envelope: Envelope | None = attrs.field(default=None, eq=False, repr=False)
