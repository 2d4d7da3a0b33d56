"""Where local messages go when no actor will handle them."""

from collections import deque
from typing import Any

import trio

from .mailbox import EnqueueResult


class DeadLetters:
    """A ref that accepts everything, counts it, and remembers the last 100 messages."""

    path = "/dead-letters"

    def __init__(self) -> None:
        self.total = 0
        self._recent: deque[Any] = deque(maxlen=100)

    @property
    def recent(self) -> list[Any]:
        """The last messages, oldest first."""
        return list(self._recent)

    def offer(self, message: object) -> EnqueueResult:
        self.total += 1
        self._recent.append(message)
        return EnqueueResult.ACCEPTED

    async def tell(self, message: object) -> None:
        await trio.lowlevel.checkpoint()
        self.offer(message)
