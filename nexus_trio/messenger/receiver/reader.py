"""From a delivery to a message with a destination, and what follows if it has none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._util.errors import NexusError, describe
from ..envelope import Delivery, Tombstone, UnknownMessage, size_of, text_or_bytes
from ..errors import TooLargeError, UnknownTypeError
from ..failed import Failure
from ..formats import GZIP_MAGIC, read_body
from ..replies import CORRELATION_HEADER, is_ask
from ..retry import RetryPolicy
from ..sends import too_large
from ..state import state_of
from ..transport import Receiver
from .job import Job
from .targets import Targets

_GZIP_BEGINS = GZIP_MAGIC[0]


class Reading(NamedTuple):
    #: The jobs that were looked at. They are the first of those given.
    jobs: Sequence[Job]
    #: Why some of them have no destination.
    errors: dict[Job, Exception]
    #: How many bytes they grew by.
    unpacked: int
    #: Whether the sender of any waits for a reply.
    has_asks: bool


class Reader:
    """It fills in a job's message, destination and route key, and changes no stage."""

    def __init__(
        self, receiver: Receiver, targets: Targets, retry_unreadable: RetryPolicy | None
    ) -> None:
        self._receiver = receiver
        self._targets = targets
        self._retry_unreadable = retry_unreadable
        self._replies = state_of(receiver) is not None

    def read(self, jobs: Sequence[Job], room: float) -> Reading:
        """It stops at a packed message once `room` bytes have been unpacked."""
        decode, size_limit = self._receiver.serializer.decode, self._receiver.max_message_size
        known, route = self._targets.by_class, self._targets.route
        errors: dict[Job, Exception] = {}
        unpacked, has_asks = 0, False

        def grow(size: int) -> None:
            nonlocal unpacked
            delivery.size += size
            unpacked += size

        for job in jobs:
            delivery = job.delivery
            body = delivery.body
            if CORRELATION_HEADER in delivery.headers and self._replies and is_ask(delivery):
                job.is_ask, job.max_batch = True, 1  # one call gives one reply
                has_asks = True
            try:
                if body and len(body) <= size_limit and body[0] != _GZIP_BEGINS:
                    message = job.message = decode(body, delivery.headers)
                elif unpacked < room:
                    message = job.message = self.message_in(delivery, grow)
                else:
                    return Reading(jobs[: jobs.index(job)], errors, unpacked, has_asks)
                job.destination = to = known.get(type(message)) or route(message, delivery)
                job.pool = to.pool
                if to.key is not None:
                    hash(key := to.key(message))  # fail here, where it parks only this message
                    job.route_key = key
            except Exception as error:
                errors[job] = error
                job.pool = self._targets.unrouted
                if not job.is_decoded:
                    job.message = UnknownMessage(delivery.headers.get("type"), body)
        return Reading(jobs, errors, unpacked, has_asks)

    def message_in(self, delivery: Delivery, on_unpacked: Callable[[int], object] = bool) -> Any:
        """A fresh copy of the message."""
        if delivery.body is None:
            return Tombstone(text_or_bytes(delivery.key))
        if len(delivery.body) > (limit := self._receiver.max_message_size):
            raise too_large(delivery.body, limit)
        decode = self._receiver.serializer.decode
        return read_body(decode, delivery.body, delivery.headers, limit, on_unpacked)

    def retry_policy_for(self, job: Job, error: Exception) -> RetryPolicy | None:
        """There is one only if a newer worker may do better."""
        is_new = isinstance(job.message, UnknownMessage) or isinstance(error, UnknownTypeError)
        return self._retry_unreadable if is_new and not isinstance(error, TooLargeError) else None


def total_size(deliveries: Sequence[Delivery]) -> int:
    """It first measures those that the transport has not."""
    if all(sizes := [each.size for each in deliveries]):
        return sum(sizes)
    for each in deliveries:
        each.size = each.size or size_of(each.body, each.headers, each.key)
    return sum([each.size for each in deliveries])


def failure_to_read(delivery: Delivery, error: Exception) -> Failure:
    """Our own errors say it all, and need no traceback."""
    if isinstance(error, NexusError):
        return Failure(delivery, describe(error))
    return Failure.from_error(delivery, error)
