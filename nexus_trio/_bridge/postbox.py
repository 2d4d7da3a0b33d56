"""Calls from one thread to another, which share a wake-up."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio

Callback = Callable[[], object]


class Postbox:
    """Any thread may `post`. `wake` has the other thread call the function that it is given."""

    def __init__(self, wake: Callable[[Callback], object]) -> None:
        self._wake = wake
        self._callbacks: deque[Callback] = deque()
        self._announced = False

    def post(self, callback: Callback) -> None:
        """Callbacks are called in the order of posting, and must not raise."""
        self._callbacks.append(callback)
        if not self._announced:
            try:
                self._announced = True
                self._wake(self.deliver)
            except BaseException:  # from a signal handler; no later callback would wake it either
                self._wake(self.deliver)
                raise

    def hold(self) -> None:
        """Wake nobody until the next `deliver`."""
        self._announced = True

    def deliver(self) -> None:
        self._announced = False
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()()


_of_this_run = trio.lowlevel.RunVar[Postbox | None]("postbox", default=None)


def postbox_of_trio() -> Postbox:
    """That of the calling run of Trio. What is posted after that run has ended is dropped."""
    if (postbox := _of_this_run.get()) is None:
        token = trio.lowlevel.current_trio_token()

        def wake(deliver: Callback) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(deliver)

        _of_this_run.set(postbox := Postbox(wake))
    return postbox
