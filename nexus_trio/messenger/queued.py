"""A message that is still in its queue, as an operator sees it."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs

#: `ready` includes a message that waits behind its key, or whose lease has run out. `delayed`
#: includes a retry that waits in the broker. They agree with `Transport.statistics`.
QueueState: TypeAlias = Literal["ready", "delayed", "in-flight"]

#: A purge calls it with the number of messages that each step has deleted, in any thread.
OnRemoved: TypeAlias = Callable[[int], None]


@attrs.frozen(kw_only=True)
class QueuedMessage:
    """Times are in seconds since the epoch."""

    message_id: str
    #: `None` if the message names none.
    type: str | None
    state: QueueState
    sent_at: float | None
    #: When a delayed one falls due.
    due: float | None = None
    #: Those that have failed so far.
    attempts: int = 0
    key: bytes | None = None
    body: bytes | None = None
