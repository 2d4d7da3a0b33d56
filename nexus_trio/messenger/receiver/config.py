"""A receiver's settings."""

import enum
from typing import Self

import attrs

from ..._util.checks import at_least, positive
from ..retry import RetryPolicy


class UnroutablePolicy(enum.Enum):
    """What becomes of a message that has no target."""

    REJECT = "reject"  #: It is parked in the failed store.
    DEAD_LETTERS = "dead_letters"  #: It goes to the `dead_letters` ref, and is acked: it is gone.


class AckPolicy(enum.Enum):
    """When the broker may forget a message."""

    AFTER_HANDLING = "after_handling"
    ON_ENQUEUE = "on_enqueue"  #: A crash loses whatever is in the mailbox.


@attrs.frozen
class ReceiverActorConfig:
    """`max_in_flight` and `max_bytes_in_flight` cap all that a receiver holds, waiting or not."""

    poll_interval: float = attrs.field(default=0.1, validator=positive)
    unroutable_policy: UnroutablePolicy = attrs.field(
        default=UnroutablePolicy.REJECT, converter=UnroutablePolicy
    )
    ack_policy: AckPolicy = attrs.field(default=AckPolicy.AFTER_HANDLING, converter=AckPolicy)
    retry: RetryPolicy = attrs.field(
        factory=RetryPolicy, validator=attrs.validators.instance_of(RetryPolicy)
    )
    max_in_flight: int = attrs.field(default=10_000, validator=at_least(1, whole=True))
    max_bytes_in_flight: int = attrs.field(default=64 * 2**20, validator=at_least(1, whole=True))
    #: For a message of an unknown type or shape, which a newer worker may be able to read.
    retry_unreadable: RetryPolicy | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(RetryPolicy))
    )

    @classmethod
    def default(cls) -> Self:
        return cls()

    def with_poll_interval(self, seconds: float) -> Self:
        return attrs.evolve(self, poll_interval=seconds)

    def with_unroutable_policy(self, policy: UnroutablePolicy) -> Self:
        return attrs.evolve(self, unroutable_policy=policy)

    def with_ack_policy(self, policy: AckPolicy) -> Self:
        return attrs.evolve(self, ack_policy=policy)

    def with_retry(self, retry: RetryPolicy) -> Self:
        return attrs.evolve(self, retry=retry)

    def with_max_in_flight(self, messages: int) -> Self:
        return attrs.evolve(self, max_in_flight=messages)

    def with_max_bytes_in_flight(self, size: int) -> Self:
        return attrs.evolve(self, max_bytes_in_flight=size)

    def with_retry_unreadable(self, retry: RetryPolicy | None) -> Self:
        return attrs.evolve(self, retry_unreadable=retry)
