"""Calling asyncio code from Trio, without losing a result to cancellation."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, ParamSpec, TypeVar

import trio

from .gil import hand_over_the_gil
from .thread import AsyncioThread, owned_tasks

P = ParamSpec("P")
T = TypeVar("T")

_NAG_SECONDS = 0.05
_CLOSE_SECONDS = 1


class Bridge(trio.abc.AsyncResource):
    """One client's use of the asyncio thread. Make it inside Trio, and close it.

    Everything that belongs to an asyncio library must run over here: constructors and plain
    methods too. Closing cancels every task that was started through this bridge.
    """

    def __init__(self) -> None:
        self._thread = AsyncioThread.acquire()
        self._token = trio.lowlevel.current_trio_token()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.closed = False

    async def call(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Await `function(...)` on the asyncio loop.

        Cancellation is passed on, and this waits for the verdict: a call that had finished
        returns its result, and the caller is cancelled at its next checkpoint.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        hand_over_the_gil()
        return await _Call(self, partial(function, *args, **kwargs)).run()  # type: ignore[no-any-return]

    def call_now(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a plain function on the asyncio loop. Trio stands still for the round trip."""
        result = concurrent.futures.Future[T]()

        def call() -> None:
            try:
                result.set_result(function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)

        self.post(call)
        return result.result()

    def post(self, function: Callable[[], object]) -> None:
        """Have the asyncio loop call `function` soon. Posts and calls begin in the order made."""
        if self.closed:
            raise trio.ClosedResourceError("the connection was used after it was closed")
        # An empty context: Trio's would make libraries over there believe that they run on Trio.
        context = Context()
        context.run(owned_tasks.set, self._tasks)
        self._thread.loop.call_soon_threadsafe(function, context=context)

    def post_back(self, function: Callable[..., object], *args: object) -> None:
        """From the asyncio loop: have Trio call `function` soon. It must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    async def aclose(self) -> None:
        """Cancel what still runs, failing its callers with `trio.ClosedResourceError`."""
        if self.closed:
            return
        ended = trio.Event()
        self.post(lambda: self._end_tasks(ended, asyncio.get_running_loop().time()))
        self.closed = True
        with trio.CancelScope(shield=True):
            await ended.wait()
            await self._thread.release()

    def _end_tasks(self, ended: trio.Event, began: float) -> None:
        loop = self._thread.loop
        if not self._tasks or loop.time() > began + _CLOSE_SECONDS:
            self.post_back(ended.set)
            return
        for task in list(self._tasks):
            task.cancel()
        loop.call_later(0.005, self._end_tasks, ended, began)


class _Call:
    """One round trip. A Trio task sleeps until the asyncio task is done, whatever happens."""

    __slots__ = ("_bridge", "_caller", "_function", "_raise_cancel", "_task")

    _task: asyncio.Task[Any]

    def __init__(self, bridge: Bridge, function: Callable[[], Awaitable[Any]]) -> None:
        self._bridge = bridge
        self._function = function
        self._caller = trio.lowlevel.current_task()
        self._raise_cancel: Callable[[], Any] | None = None

    # In Trio

    async def run(self) -> Any:
        self._bridge.post(self._start)
        await trio.lowlevel.wait_task_rescheduled(self._abort)
        if not self._task.cancelled():
            return self._task.result()
        if self._raise_cancel is not None:
            self._raise_cancel()
        if self._bridge.closed:
            raise trio.ClosedResourceError("the connection was closed during the call")
        raise trio.BrokenResourceError("the asyncio library cancelled the call")

    def _abort(self, raise_cancel: Callable[[], Any]) -> trio.lowlevel.Abort:
        self._raise_cancel = raise_cancel
        if not self._bridge.closed:
            self._bridge.post(self._cancel)
        return trio.lowlevel.Abort.FAILED

    # On the asyncio loop

    def _start(self) -> None:
        self._task = asyncio.create_task(self._await())
        self._task.add_done_callback(self._done)

    async def _await(self) -> Any:
        return await self._function()

    def _done(self, _: object) -> None:
        self._bridge.post_back(trio.lowlevel.reschedule, self._caller)

    def _cancel(self) -> None:
        # Again and again, as in Trio: asyncio code can swallow one cancellation and wait on.
        if self._task.cancel():
            asyncio.get_running_loop().call_later(_NAG_SECONDS, self._cancel)
