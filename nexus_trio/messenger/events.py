"""What a receiver tells the `events` callable about messages."""

from typing import Any

import attrs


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


@attrs.frozen
class MessageParked:
    """The message's last attempt failed, and it is in the failed store."""

    message: Any
    error: str
    attempts: int
