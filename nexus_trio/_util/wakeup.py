"""The link between synchronous code and the tasks that act on what it changes."""

import trio


class Wakeup:
    """An event that can be used again: `wait` returns once for any number of `set` calls.

    A `set` wakes every task that waits, or else the next one to wait.
    """

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    def clear(self) -> None:
        """Forget earlier calls of `set`, because the caller is about to look for itself."""
        if self._event.is_set():
            self._event = trio.Event()

    async def wait(self) -> None:
        event = self._event
        await event.wait()
        if self._event is event:
            self.clear()


class Alarm(Wakeup):
    """A wake-up that can also be set for later, without waking the task to tell it so."""

    __slots__ = ("_sleep",)

    def __init__(self) -> None:
        super().__init__()
        self._sleep = trio.CancelScope()

    def set_in(self, seconds: float) -> None:
        self._sleep.deadline = min(self._sleep.deadline, trio.current_time() + seconds)

    async def wait_until(self, deadline: float) -> None:
        with trio.move_on_at(deadline) as self._sleep:
            await self.wait()
