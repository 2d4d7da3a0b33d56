"""The thread that a connection lives in."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

import attrs
import trio

from ..._bridge.clock import hold_the_clock
from ..._bridge.gil import give_a_head_start, hand_over_the_gil

T = TypeVar("T")

_IDLE_SECONDS = 1


@attrs.define(eq=False)
class _Poll:
    look: Callable[[], bool]
    seconds: float
    on_found: Callable[[], None]
    due: float

    def look_if_due(self, now: float) -> None:
        if now < self.due:
            return
        with suppress(Exception):  # the caller meets it again when it looks for itself
            if not self.look():
                self.due = time.monotonic() + self.seconds
                return
        self.due = math.inf
        with suppress(trio.RunFinishedError):
            self.on_found()


class OwnThread:
    """Like `trio.to_thread`, but always the same thread.

    The C allocator keeps freed memory for each thread. Trio's threads take turns with the user's
    `def` handlers, so each of them would come to keep room for a fetch of large bodies.
    """

    def __init__(self, when_idle: Callable[[], None]) -> None:
        self._when_idle = when_idle
        self._callers = 0
        self._polls: tuple[_Poll, ...] = ()  # Trio replaces it, and the thread only reads it
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        Thread(target=self._serve, name="nexus-trio sqlite", daemon=True).start()

    @trio.lowlevel.enable_ki_protection  # or a Ctrl-C could leave a job with nobody to wake
    async def run(self, work: Callable[[], T]) -> T:
        """If this is cancelled, the work was not started."""
        await trio.lowlevel.checkpoint_if_cancelled()
        result: Future[T] = Future()
        caller, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()

        def job() -> None:
            if not result.set_running_or_notify_cancel():
                return
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(trio.lowlevel.reschedule, caller)

        def abort(_: object) -> trio.lowlevel.Abort:
            return trio.lowlevel.Abort.SUCCEEDED if result.cancel() else trio.lowlevel.Abort.FAILED

        self._jobs.put(job)
        hand_over_the_gil()
        self._callers += 1
        try:
            with hold_the_clock():
                await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            self._callers -= 1
        if self._callers:  # SQLite then works on the next call while we use this result
            give_a_head_start()
        return result.result()

    @contextmanager
    def polling(
        self, look: Callable[[], bool], seconds: float, on_found: Callable[[], None]
    ) -> Iterator[None]:
        """Within the block, the thread calls `look` once in so many seconds, between its jobs.

        Trio is woken only to call `on_found`, once `look` returns true or raises.
        """
        in_trio = partial(trio.lowlevel.current_trio_token().run_sync_soon, on_found)
        poll = _Poll(look, seconds, in_trio, due=time.monotonic() + seconds)
        self._polls += (poll,)
        self._jobs.put(lambda: None)  # or the thread might sleep past the first look
        try:
            yield
        finally:
            self._polls = tuple(each for each in self._polls if each is not poll)

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._next_job():
            job()
            del job  # or its messages would stay in memory until the next one comes

    def _next_job(self) -> Callable[[], None] | None:
        idle_at = time.monotonic() + _IDLE_SECONDS
        while (now := time.monotonic()) < idle_at:
            for poll in self._polls:
                poll.look_if_due(now)
            wake_at = min([idle_at, *(poll.due for poll in self._polls)])
            with suppress(Empty):
                return self._jobs.get(timeout=max(wake_at - time.monotonic(), 0))
        return self._when_idle
