"""The failed store: where a message is parked, whole, with the reason."""

import abc
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from .._util.errors import describe, presentable
from .envelope import Delivery

TRACEBACK_LIMIT = 4000
# A page of the failed store ends at whichever comes first.
PAGE_MESSAGES = 1000
PAGE_BYTES = 16 * 2**20


@attrs.frozen
class Failure:
    """A delivery to park, and why. The texts are capped, so parking adds a fixed size at most."""

    delivery: Delivery
    error: str
    traceback: str = ""

    @classmethod
    def from_error(cls, delivery: Delivery, error: BaseException) -> Self:
        # Cut each line first, or one huge message would push all the frames out.
        lines = "".join(traceback.format_exception(presentable(error), limit=-20)).splitlines()
        text = "\n".join(line[:300] for line in lines)[-TRACEBACK_LIMIT:]
        return cls(delivery, describe(error), text.encode(errors="backslashreplace").decode())


@attrs.frozen
class FailedMessage:
    """A parked message. `failed_at` is in seconds since the epoch."""

    id: str
    body: bytes | None
    headers: Mapping[str, Any]
    key: bytes | None
    error: str
    traceback: str
    attempts: int
    failed_at: float
    #: As on its `Envelope`.
    message_id: str | None = attrs.field(default=None, kw_only=True)
    sent_at: float | None = attrs.field(default=None, kw_only=True)

    @property
    def type(self) -> str | None:
        name = self.headers.get("type")
        return None if name is None else str(name)


class FailedStore(abc.ABC):
    """The messages that were parked when it was opened. `async for` gives pages, oldest first."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sequence[FailedMessage]:
        if page := await self.next_page():
            return page
        raise StopAsyncIteration

    @abc.abstractmethod
    async def next_page(self) -> Sequence[FailedMessage]:
        """The next messages, bounded in count and bytes; none at the end."""

    @abc.abstractmethod
    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        """Put these back in the queue with no attempts used. Returns how many were still here."""

    @abc.abstractmethod
    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        """Delete these for good. Returns how many were still here."""
