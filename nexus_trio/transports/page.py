"""Filling one page of a failed store."""

from ..messenger.failed import PAGE_BYTES, PAGE_MESSAGES, FailedMessage


class Page:
    """Add until it is `full`. The last message may overshoot, so even a huge one has a page."""

    def __init__(self) -> None:
        self.messages: list[FailedMessage] = []
        self._size = 0

    def add(self, message: FailedMessage, size: int) -> None:
        self.messages.append(message)
        self._size += size

    @property
    def full(self) -> bool:
        return len(self.messages) >= PAGE_MESSAGES or self._size >= PAGE_BYTES
