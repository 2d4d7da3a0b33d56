"""The link between synchronous rules and the one task that acts on them."""

import trio


class Wakeup:
    """An event that can be used again: `wait` returns once for any number of `set` calls."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self) -> None:
        await self._event.wait()
        self._event = trio.Event()
