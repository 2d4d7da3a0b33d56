"""Keeping what one call of a handler sets or raises away from other calls, and from the worker."""

import inspect
import signal
import traceback
from collections.abc import Coroutine, Generator
from contextvars import Context
from typing import Any, Self

import trio

#: What the first step of a coroutine gives, if it has returned without waiting.
RETURNED = object()


class _Steps(Generator[Any, Any, Any]):
    """Awaits `coroutine` in `context`. A task of its own would do that at ten times the cost.

    The caller has taken the first step, since most calls need no other:
    ``request = context.run(next, coroutine.__await__(), RETURNED)``
    """

    __slots__ = ("_context", "_coroutine", "_request")

    def __init__(
        self, context: Context, coroutine: Coroutine[Any, Any, Any], request: object
    ) -> None:
        self._context = context
        self._coroutine = coroutine
        self._request = request

    def __await__(self) -> Self:
        return self

    def throw(self, *error: Any) -> Any:
        try:
            return self._context.run(self._coroutine.throw, *error)
        finally:
            del error  # it is on its way out, and would make a cycle with this frame

    def close(self) -> None:
        self._context.run(self._coroutine.close)

    def __getattr__(self, name: str) -> Any:
        """Such as `cr_frame`, by which one finds where a task waits."""
        return getattr(self._coroutine, name)


class Isolated(_Steps):
    __slots__ = ("_outer", "_task")

    def __init__(
        self, context: Context, coroutine: Coroutine[Any, Any, Any], request: object
    ) -> None:
        super().__init__(context, coroutine, request)
        self._task = trio.lowlevel.current_task()
        self._outer = self._task.context

    def __next__(self) -> Any:
        """Pass on to Trio what the first step asked of it."""
        return self._request

    def send(self, value: Any) -> Any:
        try:
            if self._task.context is not self._outer:  # `from_thread.run` has lent it a thread's
                return self._coroutine.send(value)
            return self._context.run(self._coroutine.send, value)
        finally:
            del value  # it may hold the error that is on its way out, and would make a cycle


class IsolatedOnAsyncio(_Steps):
    __slots__ = ()

    def send(self, value: None = None) -> Any:
        """asyncio sends nothing, so the first step that it takes looks like any other."""
        if (request := self._request) is not RETURNED:
            self._request = RETURNED
            return request
        return self._context.run(self._coroutine.send, None)

    __next__ = send


def failure_in(error: BaseException) -> BaseException | None:
    """The part of `error` that fails the attempt, or `None` if it is meant to stop the worker.

    A `sys.exit()` in a handler is a failure like any other. A cancellation or a Ctrl-C is not.
    """
    if not isinstance(error, BaseExceptionGroup):
        return None if isinstance(error, trio.Cancelled) or _is_from_outside(error) else error
    if error.subgroup(_is_from_outside) is not None:
        return None
    return error.split(trio.Cancelled)[1]  # a cancellation comes again by itself


def _is_from_outside(error: BaseException) -> bool:
    if isinstance(error, Exception | BaseExceptionGroup):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, GeneratorExit):  # Python closes a coroutine by throwing this into it
        return len(codes) < 2
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    if isinstance(error, KeyboardInterrupt) and signal.default_int_handler in handlers:
        return True  # that one is written in C, and leaves no frame to tell by
    functions = (inspect.unwrap(getattr(each, "func", each)) for each in handlers if callable(each))
    return any(getattr(function, "__code__", None) in codes for function in functions)
