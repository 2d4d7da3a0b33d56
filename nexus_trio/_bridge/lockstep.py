"""An asyncio loop in Trio's virtual time.

The loop reads Trio's clock, and runs in turns. The clock stands still during a turn, which lasts
until the loop has nothing left to do. Trio then sleeps until the loop's next timer for it.
"""

import asyncio
import math
import selectors
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from contextvars import Context
from typing import Any, Self

import trio

from .._util.wakeup import Wakeup
from .clock import PATIENCE_SECONDS, hold_the_clock, time_is_virtual
from .event_loop import EventLoop, Selector, await_frames
from .portal import Portal
from .postbox import Postbox
from .turns import thread_turn

# A task that never waits must not keep Trio from its own turn.
_ROUNDS_IN_A_TURN = 1000
# These wait for a timer, for Trio, or for a task that holds what they want.
_QUIET = {
    each.__code__
    for each in (asyncio.sleep, asyncio.Lock.acquire, asyncio.Semaphore.acquire, Portal.call)
}
_JOINING = {each.__code__ for each in (asyncio.wait, asyncio.TaskGroup.__aexit__)}

_Events = list[tuple[selectors.SelectorKey, int]]


class LoopThread(threading.Thread):
    #: Only Trio can give its loop anything to do, so it is no way out of a deadlock.
    waits_for_trio = False


class _VirtualLoop(EventLoop):
    def __init__(self, selector: Selector, now: Callable[[], float]) -> None:
        super().__init__(selector)
        self._now = now
        # asyncio adds this to the time, and a nanosecond is lost in a float after 97 days.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._now()


class Lockstep(Selector):
    def __init__(self, thread: LoopThread, calls: Mapping[object, asyncio.Task[Any]]) -> None:
        super().__init__()
        self._thread = thread
        thread.waits_for_trio = True
        self._calls = calls
        self._token = trio.lowlevel.current_trio_token()
        self._wakeup = Wakeup()
        self.loop: EventLoop = _VirtualLoop(self, trio.lowlevel.current_clock().current_time)
        (self._own_pipe,) = self.get_map()  # by which other threads wake the loop
        self.postbox = Postbox(lambda _: self._wakeup.set())
        self._has_turn = False
        self._turn_ended: trio.Event | None = None
        self._rounds = 0
        # What the last turn left.
        self._next_timer = math.inf
        #: For each call that may be waiting for the world, the real time until which we do too.
        self._patience: dict[object, float] = {}
        self._holds_the_clock = False

    @classmethod
    def if_time_is_virtual(
        cls, thread: LoopThread, calls: Mapping[object, asyncio.Task[Any]]
    ) -> Self | None:
        return cls(thread, calls) if time_is_virtual() else None

    # In Trio

    async def drive(self, scope: trio.CancelScope) -> None:
        with scope:
            while True:
                holding = hold_the_clock() if self._holds_the_clock else nullcontext()
                with holding, trio.move_on_at(self._next_timer):
                    await self._wakeup.wait()
                self._thread.waits_for_trio = False
                async with thread_turn():
                    self._wakeup.clear()
                    self._has_turn, ended = True, trio.Event()
                    self.loop.call_soon_threadsafe(self._begin_turn, ended, context=Context())
                    await ended.wait()
                has_sockets = not self.loop.is_closed() and len(self.get_map()) > 1
                self._thread.waits_for_trio = not (has_sockets or self._holds_the_clock)

    # On the loop

    def _begin_turn(self, ended: trio.Event) -> None:
        self._turn_ended, self._rounds = ended, 0
        self.postbox.deliver()

    def wait(self, timeout: float | None) -> _Events:
        if self._turn_ended is not None:
            self._rounds += 1
            if events := super().wait(0):
                self._heard(events)
            if (events or timeout == 0) and self._rounds < _ROUNDS_IN_A_TURN:
                return events
            self._end_turn(0 if events else timeout)
        if timeout == 0:
            return super().wait(0)
        ends = max(self._patience.values()) if self._holds_the_clock else None
        events = super().wait(ends and max(ends - time.monotonic(), 0))
        self._heard(events)
        if not self._has_turn:
            self._tell_trio(self._wakeup.set)
        return events

    def close(self) -> None:
        if self._turn_ended is not None:
            self._end_turn(None)
        super().close()

    def _heard(self, events: _Events) -> None:
        """The world has spoken, unless this is only Trio beginning a turn."""
        if any(key.fd != self._own_pipe or not self._has_turn for key, _ in events):
            self._patience = dict.fromkeys(self._patience, time.monotonic() + PATIENCE_SECONDS)

    def _end_turn(self, timeout: float | None) -> None:
        now, ended = time.monotonic(), self._turn_ended
        assert ended is not None
        self._next_timer = math.inf if timeout is None else self.loop.time() + timeout
        tasks = {call: [task] for call, task in self._calls.items()}
        for task, origin in self.loop.started_tasks():
            tasks.get(origin.call, []).append(task)
        self._patience = {
            call: self._patience.get(call, now + PATIENCE_SECONDS)
            for call, of_call in tasks.items()
            if _may_wait_for_the_world(of_call)
        }
        self._holds_the_clock = any(ends > now for ends in self._patience.values())
        self._turn_ended, self._has_turn = None, False
        self._tell_trio(ended.set)

    def _tell_trio(self, function: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)


def _may_wait_for_the_world(tasks: list[asyncio.Task[Any]]) -> bool:
    """A socket or a thread may be behind any future, so only a few waits are known not to."""
    quiet = [task for task in tasks if any(f.f_code in _QUIET for f in await_frames(task))]
    return not quiet or not all(task in quiet or _joins_others(task) for task in tasks)


def _joins_others(task: Any) -> bool:
    waiter = task._fut_waiter  # asyncio has no public way to ask what a task waits for
    if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # that of `gather`
        return True
    codes = [frame.f_code for frame in await_frames(task)]
    return not _JOINING.isdisjoint(codes) or codes[-1:] == [asyncio.wait_for.__code__]
