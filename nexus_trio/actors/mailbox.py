"""How many messages may wait for an actor, and what happens to one more."""

import enum

import attrs

from .._util.checks import at_least


class Overflow(enum.Enum):
    """What a full mailbox does with another message."""

    BACKPRESSURE = "backpressure"  #: `tell` waits, and `offer` refuses.
    DROP = "drop"  #: The message goes to dead letters.


class EnqueueResult(enum.Enum):
    """The answer to `offer`."""

    ACCEPTED = "accepted"
    BACKPRESSURED = "backpressured"  #: The mailbox is full; the caller still has the message.
    DROPPED = "dropped"  #: The mailbox is full and drops, or the actor is stopping.


@attrs.frozen
class Mailbox:
    """The settings of the bounded memory channel that an actor reads."""

    capacity: int = attrs.field(default=1024, validator=at_least(1, whole=True))
    overflow: Overflow = attrs.field(default=Overflow.BACKPRESSURE, converter=Overflow)
