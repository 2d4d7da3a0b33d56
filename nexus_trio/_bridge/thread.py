"""The one asyncio thread of a Trio run. It lives for as long as some `Bridge` is open."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar
from typing import Any

import trio
from anyio.from_thread import start_blocking_portal

from .clock import hold_the_clock
from .gil import share_the_gil

#: The tasks of the bridge that the running asyncio code works for.
owned_tasks: ContextVar[set[asyncio.Task[Any]]] = ContextVar("owned_tasks")


class AsyncioThread:
    def __init__(self) -> None:
        self._users = 0
        self._released = trio.Event()
        self._ended = trio.Event()
        self._portal = ExitStack()
        portal = self._portal.enter_context(start_blocking_portal(name="nexus-trio asyncio"))
        self.loop: asyncio.AbstractEventLoop = Context().run(portal.call, _prepare_loop)
        trio.lowlevel.spawn_system_task(self._host)

    @classmethod
    def acquire(cls) -> "AsyncioThread":
        # One for each run, not for the process: a forked child has the objects but not the thread.
        thread = _current.get() or cls()
        _current.set(thread)
        thread._users += 1
        return thread

    async def release(self) -> None:
        self._users -= 1
        if not self._users:
            _current.set(None)
            self._released.set()
            await self._ended.wait()

    async def _host(self) -> None:
        """A system task is cancelled when the run ends, so a forgotten client cannot hang exit."""
        try:
            with share_the_gil():
                await self._released.wait()
        finally:
            # Only a name lookup that hangs can take this long, and the thread is a daemon.
            with trio.move_on_after(1, shield=True), hold_the_clock():
                await self._close_portal()
            self._ended.set()

    async def _close_portal(self) -> None:
        """Not in one of Trio's threads, which would stay, and make Python warn of the next fork."""
        closed, token = trio.Event(), trio.lowlevel.current_trio_token()

        def close() -> None:
            try:
                self._portal.close()
            finally:
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(closed.set)

        thread = threading.Thread(target=close, name="nexus-trio closing", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12.1 starts no thread in an `atexit` function
            self._portal.close()
            return
        await closed.wait()
        thread.join()


_current = trio.lowlevel.RunVar[AsyncioThread | None]("asyncio_thread", default=None)


async def _prepare_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.get_running_loop()
    loop.set_task_factory(_create_task)
    loop.set_default_executor(_ThreadForEachCall())
    return loop


class _ThreadForEachCall(ThreadPoolExecutor):
    """For looking up names. Python's own takes no work once the main thread has ended.

    Other threads and `atexit` functions may still send then.
    """

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **named))
                except BaseException as error:
                    future.set_exception(error)

        future = Future[Any]()
        threading.Thread(target=run, name="nexus-trio lookup", daemon=True).start()
        return future


def _create_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
) -> asyncio.Task[Any]:
    """asyncio has no nurseries, so note who started each task, to end it when its bridge closes."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    if (tasks := owned_tasks.get(None)) is not None:
        tasks.add(task)
        task.add_done_callback(tasks.discard)
    return task
