"""A system's shutdown: why it began, who wants to know, and the deadline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio


class Shutdown:
    def __init__(self) -> None:
        self.reason: str | None = None
        #: Around all of the system's actors.
        self.scope = trio.CancelScope()
        self._watchers: dict[object, Callable[[], object]] = {}

    def announce(self) -> None:
        for watcher in list(self._watchers.values()):
            watcher()

    @contextmanager
    def watch(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `callback` as a shutdown begins, or now if one has."""
        key = object()
        self._watchers[key] = callback
        try:
            if self.reason is not None:
                callback()
            yield
        finally:
            del self._watchers[key]
