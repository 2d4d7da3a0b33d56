"""Calling Trio code from a plain thread, from asyncio, or from another run of Trio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from .._util.nurseries import open_plain_nursery
from .postbox import Callback, postbox_of_trio

T = TypeVar("T")


class Verdict(Generic[T]):
    """How some work in another thread ended."""

    __slots__ = ("_errors", "_on_given", "_value")

    _value: T

    def __init__(self, on_given: Callback) -> None:
        self._on_given = on_given
        self._errors: list[BaseException] = []

    def give(self, value: T) -> None:
        self._value = value
        self._on_given()

    def give_error(self, error: BaseException) -> None:
        self._errors.append(error)
        self._on_given()

    def unwrap(self) -> T:
        if self._errors:
            raise self._errors.pop()  # kept nowhere, since its traceback leads back here
        return self._value


#: Begins some work, which is to give that verdict. Returns how to call it off.
Begin = Callable[[Verdict[T]], Callback]


class Portal:
    """Runs each function in a task of its own, in a copy of its caller's context."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._post = postbox_of_trio().post

    def begin(self, function: Callable[[], Awaitable[T]], verdict: Verdict[T]) -> Callback:
        """From any thread. The caller sees to it that the portal is still open."""
        scope = trio.CancelScope()
        start = partial(self._nursery.start_soon, _run, function, scope, verdict)
        self._post(partial(copy_context().run, start))
        return partial(self._post, scope.cancel)

    async def call(
        self, function: Callable[[], Awaitable[T]], post: Callable[[Callback], Any]
    ) -> T:
        """From asyncio, on the loop that `post` leads to."""
        return await wait_in_asyncio(partial(self.begin, function), post)


async def _run(
    function: Callable[[], Awaitable[T]], scope: trio.CancelScope, verdict: Verdict[T]
) -> None:
    try:
        with scope:
            return verdict.give(await function())
    except Exception as error:
        return verdict.give_error(error)
    except BaseException:
        verdict.give_error(trio.ClosedResourceError("the connection was closed during the call"))
        raise


@asynccontextmanager
async def open_portal() -> AsyncIterator[Portal]:
    """Its tasks are shielded until the block ends, since a caller that cleans up may need them."""

    async def serve(task_status: trio.TaskStatus[Portal]) -> None:
        with shield:
            async with trio.open_nursery() as tasks:
                task_status.started(Portal(tasks))
                await trio.sleep_forever()

    shield = trio.CancelScope(shield=True)
    async with open_plain_nursery() as nursery:
        try:
            yield await nursery.start(serve)
        finally:
            shield.cancel()


# Three ways to wait. A caller that is interrupted calls the work off, and does not wait for it.


def wait_in_thread(begin: Begin[T]) -> T:
    (given := threading.Lock()).acquire()
    verdict: Verdict[T] = Verdict(given.release)
    call_off = begin(verdict)
    try:
        given.acquire()
    except BaseException:
        call_off()
        raise
    return verdict.unwrap()


async def wait_in_asyncio(begin: Begin[T], post: Callable[[Callback], Any] | None = None) -> T:
    """`post` replaces the loop's `call_soon_threadsafe`."""
    given, post = asyncio.Event(), post or asyncio.get_running_loop().call_soon_threadsafe

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            post(given.set)

    return await _wait(begin, wake, given.wait)


async def wait_in_trio(begin: Begin[T]) -> T:
    await trio.lowlevel.checkpoint_if_cancelled()
    given = trio.Event()
    return await _wait(begin, partial(postbox_of_trio().post, given.set), given.wait)


async def _wait(begin: Begin[T], wake: Callback, woken: Callable[[], Awaitable[object]]) -> T:
    verdict: Verdict[T] = Verdict(wake)
    call_off = begin(verdict)
    try:
        await woken()
    except BaseException:
        call_off()
        raise
    return verdict.unwrap()
