"""An asyncio loop that other threads can look into: who started each task, and what blocks it."""

import asyncio
import gc
import inspect
import math
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs

from .gil import Nap

#: The call that the running asyncio code works for.
current_call: ContextVar[object] = ContextVar("current_call", default=None)


class Origin(NamedTuple):
    call: Any
    #: The globals of the module whose code asked for the task.
    module: dict[str, Any]


class Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        #: When the loop last came round, by the real clock. `None` while it waits.
        self.busy_since: float | None = None
        self._nap = Nap()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.busy_since = None
        self._nap.before_io_wait(math.inf if timeout is None else timeout)
        events = self.wait(timeout)
        self.busy_since = time.monotonic()
        return events

    def wait(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(timeout)


@attrs.define
class Work:
    call: object
    #: The thread that does it, once that has begun.
    ident: int | None = None


class Threads(ThreadPoolExecutor):
    """Those of `asyncio.to_thread`, which go on when the task that awaits them is cancelled."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self.unfinished: dict[Future[Any], Work] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        def run() -> Any:
            work.ident = threading.get_ident()
            return function(*args, **named)

        work = Work(current_call.get())
        future = super().submit(run)
        if function is not socket.getaddrinfo:  # it may be slow, but it changes nothing
            self.unfinished[future] = work
            future.add_done_callback(self.unfinished.pop)
        return future

    def of(self, call: object) -> dict[Future[Any], Work]:
        """Any thread may ask."""
        return {done: work for done, work in self.unfinished.copy().items() if work.call is call}

    async def wait_for(self, call: object) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, self.of(call)), return_exceptions=True)


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: Selector) -> None:
        super().__init__(selector)
        self.selector = selector
        self.threads = Threads()
        self.set_default_executor(self.threads)
        self._origins = WeakKeyDictionary[asyncio.Task[Any], Origin]()

    # Not a task factory, since the program may want to set one.
    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        if (call := current_call.get()) is not None:
            frame = sys._getframe(1)
            while frame.f_globals is vars(asyncio.tasks) and frame.f_back is not None:
                frame = frame.f_back
            self._origins[task] = Origin(call, frame.f_globals)
        return task

    def started_tasks(self) -> list[tuple[asyncio.Task[Any], Origin]]:
        """Those that calls have started, and that still run. Any thread may ask."""
        tasks = filter(None, (ref() for ref in self._origins.keyrefs()))
        return [(task, self._origins[task]) for task in tasks if not task.done()]

    @property
    def blocked_seconds(self) -> float:
        since = self.selector.busy_since
        return 0 if since is None else time.monotonic() - since


def await_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Where a task waits, from its outermost coroutine inward."""
    step: Any = task.get_coro()
    while step is not None:
        if kind := next((each for each in ("cr", "ag") if hasattr(step, f"{each}_frame")), None):
            if (frame := getattr(step, f"{kind}_frame")) is not None:
                yield frame
            step = getattr(step, f"{kind}_await")
        elif inspect.isgenerator(step):
            step = step.gi_yieldfrom
        else:  # what `__await__` or `anext` gave may wrap a coroutine, and shows it no other way
            wrapped = gc.get_referents(step)[:1]
            step = next(
                (e for e in wrapped if inspect.iscoroutine(e) or inspect.isasyncgen(e)), None
            )
