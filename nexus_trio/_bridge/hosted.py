"""An asyncio loop for a program's own code, in a thread that lasts as long as a Trio block.

It is not the loop of the broker clients, whose heartbeats must go on whatever that code does.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import sniffio
import trio

from .._util.nurseries import open_plain_nursery
from .event_loop import EventLoop, Selector, current_call
from .gil import hand_over_the_gil, share_the_gil
from .lockstep import Lockstep, LoopThread
from .portal import Portal, Verdict, open_portal
from .postbox import Postbox, postbox_of_trio
from .variables import set_variables, variables_of

T = TypeVar("T")


class HostedLoop:
    """Get one from `open_hosted_loop`."""

    def __init__(self, portal: Portal) -> None:
        self._portal = portal
        self.thread = LoopThread(target=self._run, name="asyncio handlers", daemon=True)
        #: The calls that are under way on the loop, each with its task.
        self.calls: dict[object, asyncio.Task[Any]] = {}
        self.lockstep = Lockstep.if_time_is_virtual(self.thread, self.calls)
        self.loop = self.lockstep.loop if self.lockstep else EventLoop(Selector())
        postbox = self.lockstep.postbox if self.lockstep else Postbox(self._wake)
        self.post = postbox.post
        self.post_back = postbox_of_trio().post
        self._ended = trio.Event()
        self._is_over = False

    # In Trio

    def start(self, function: Callable[[], Awaitable[T]], *, lasts: bool = False) -> "Call[T]":
        """Have the loop await `function()` in a new task. The caller must `wait` for that call."""
        call = Call(self, function, lasts)
        self._spawn(call.run)
        return call

    async def call(self, function: Callable[[], Awaitable[T]], *, lasts: bool = False) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.start(function, lasts=lasts).wait()

    @asynccontextmanager
    async def entered(
        self, manager: AbstractAsyncContextManager[T], *, lasts: bool = False
    ) -> AsyncIterator[T]:
        """An asyncio context manager around a Trio block, as if both were in one task.

        They see each other's context variables and errors. If the manager cancels its task, as
        a `TaskGroup` or a timeout does, that cancels the block.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        stay = _Stay(self, manager, lasts)
        self._spawn(stay.run)
        value, context = await stay.entering.wait()
        with variables_of(context):
            try:
                with stay.block:
                    yield value
            except BaseException as error:
                if not await stay.leave(error):
                    raise
            else:
                await stay.leave(None)

    def _spawn(self, function: Callable[[], Coroutine[Any, Any, object]]) -> None:
        context, name = copy_context(), trio.lowlevel.current_task().name
        # Under `anyio.run` this says "trio", and libraries over there would believe it.
        context.run(sniffio.current_async_library_cvar.set, None)
        context.run(current_call.set, None)
        hand_over_the_gil()
        # Not through the program's task factory: if that raised, nobody would hear of it.
        self.post(lambda: asyncio.Task(function(), loop=self.loop, name=name, context=context))

    def _wake(self, deliver: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(deliver, context=Context())

    async def _close(self) -> None:
        await self.call(self.loop.shutdown_asyncgens)
        await self.call(self.loop.shutdown_default_executor)
        self.post(self._stop)
        await self._ended.wait()
        self.thread.join()

    # On the loop

    def is_current(self) -> bool:
        return threading.current_thread() is self.thread

    async def call_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        return await self._portal.call(function, self.post)

    def _run(self) -> None:
        while not self._is_over:
            # asyncio lets these two out of a task, though whoever awaits that task gets them too.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
        self.post_back(self._ended.set)
        self.loop.close()

    def _stop(self) -> None:
        self._is_over = True
        self.loop.stop()


class Call(Generic[T]):
    """What a Trio task waits for on the loop."""

    __slots__ = ("_function", "_is_cancelled", "_verdict", "done", "host", "lasts", "task")

    def __init__(self, host: HostedLoop, function: Callable[[], Awaitable[T]], lasts: bool) -> None:
        self.host = host
        #: Whether the tasks that it starts are meant to go on after it.
        self.lasts = lasts
        self._function = function
        self._is_cancelled = False
        self.done = trio.Event()
        self._verdict: Verdict[T] = Verdict(partial(host.post_back, self.done.set))
        #: While the function runs.
        self.task: asyncio.Task[Any] | None = None

    async def wait(self) -> T:
        """Cancellation is passed on once, as asyncio code expects, and this waits for the end.

        A call that ends all the same gives its result, and the next checkpoint is cancelled.
        """
        try:
            await self._wait_done()
        except BaseException as cancelled:
            self.host.post(self._cancel)
            with trio.CancelScope(shield=True):
                await self._wait_done()
            try:
                return self._verdict.unwrap()
            except asyncio.CancelledError as error:
                cancelled.__traceback__ = error.__traceback__  # it shows where the call waited
            raise
        return self._verdict.unwrap()

    async def _wait_done(self) -> None:
        if not self.done.is_set():
            trio.lowlevel.current_task().custom_sleep_data = self
            await self.done.wait()

    # From any thread

    @staticmethod
    def awaited_by(task: trio.lowlevel.Task) -> "Call[Any] | None":
        call = task.custom_sleep_data
        return call if isinstance(call, Call) else None

    def tasks(self) -> list[asyncio.Task[Any]]:
        """Its own task, and those that it has started."""
        started = [task for task, origin in self.host.loop.started_tasks() if origin.call is self]
        return [task, *started] if (task := self.task) else []

    def threads(self) -> list[int]:
        return [work.ident for work in self.host.loop.threads.of(self).values() if work.ident]

    def has_the_loop(self) -> bool:
        return asyncio.current_task(self.host.loop) in self.tasks()

    # On the loop

    async def run(self) -> bool:
        """Returns whether the function did."""
        self.task = task = asyncio.current_task()
        assert task is not None
        self.host.calls[self] = task
        current_call.set(self)
        try:
            try:
                value = await self._function()
            finally:
                if self._is_cancelled:  # or its threads would work beside the next call
                    await self.host.loop.threads.wait_for(self)
        except BaseException as error:
            self._end()
            self._verdict.give_error(error)
            return False
        self._end()
        self._verdict.give(value)
        return True

    def _end(self) -> None:
        self.task = None
        del self.host.calls[self], self._function
        self.host.loop.selector.busy_since = time.monotonic()  # it is at work, and not blocked

    def _cancel(self) -> None:
        if self.task is not None:
            self._is_cancelled = True
            self.task.cancel()
        elif hasattr(self, "_function"):  # it has yet to begin
            self.host.loop.call_soon(self._cancel)


class _Stay(Generic[T]):
    """One asyncio task that enters a context manager, waits for Trio's block, and leaves it."""

    def __init__(
        self, host: HostedLoop, manager: AbstractAsyncContextManager[T], lasts: bool
    ) -> None:
        self._host = host
        self._manager = manager
        self.entering = Call(host, self._enter, lasts)
        self._leaving = Call(host, self._exit, lasts)
        self.block = trio.CancelScope()
        self._block_ended = asyncio.Event()
        self._error: BaseException | None = None
        self._cancelled: asyncio.CancelledError | None = None
        self._variables = Context()

    async def leave(self, error: BaseException | None) -> bool:
        """Returns whether the manager swallows `error`."""
        is_cancelled = trio.current_effective_deadline() == -float("inf")
        if isinstance(error, BaseExceptionGroup):
            error = error.split(trio.Cancelled)[1] or asyncio.CancelledError()
        self._error = asyncio.CancelledError() if isinstance(error, trio.Cancelled) else error
        self._variables = copy_context()
        self._host.post(self._block_ended.set)
        with trio.CancelScope(shield=is_cancelled):  # asyncio code cleans up after a cancellation
            swallows = await self._leaving.wait()
        return bool(swallows)

    async def run(self) -> None:
        if await self.entering.run():
            while not self._block_ended.is_set():
                try:
                    await self._block_ended.wait()
                except asyncio.CancelledError as cancelled:
                    self._cancelled = cancelled
                    self._host.post_back(self.block.cancel)
            await self._leaving.run()

    async def _enter(self) -> tuple[T, Context]:
        return await self._manager.__aenter__(), copy_context()

    async def _exit(self) -> bool | None:
        set_variables(self._variables)
        current_call.set(self._leaving)
        given, self._error = self._error, None
        if (error := given or self._cancelled) is None:
            return await self._manager.__aexit__(None, None, None)
        try:
            swallowed = await self._manager.__aexit__(type(error), error, error.__traceback__)
        except BaseException as raised:
            if raised is not given:
                raise
            return False
        if given is None and not swallowed:
            raise error
        return swallowed


@asynccontextmanager
async def open_hosted_loop() -> AsyncIterator[HostedLoop]:
    """The caller ends the loop's tasks before it leaves the block."""
    async with open_portal() as portal, open_plain_nursery() as nursery:
        host, driving = HostedLoop(portal), trio.CancelScope(shield=True)
        if host.lockstep is not None:
            nursery.start_soon(host.lockstep.drive, driving, name="asyncio in virtual time")
        host.thread.start()
        try:
            with share_the_gil():
                yield host
        finally:
            with trio.CancelScope(shield=True):
                await host._close()
            driving.cancel()
