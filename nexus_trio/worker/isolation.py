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


class Isolated(Generator[Any, Any, Any]):
    """Awaits `coroutine` in `context`. A task of its own would do that at ten times the cost.

    The caller has taken the first step, since most calls need no other:
    ``request = context.run(next, coroutine.__await__(), RETURNED)``
    """

    __slots__ = ("_context", "_coroutine", "_outer", "_request", "_task")

    def __init__(
        self, context: Context, coroutine: Coroutine[Any, Any, Any], request: object
    ) -> None:
        self._context = context
        self._coroutine = coroutine
        self._request = request
        self._task = trio.lowlevel.current_task()
        self._outer = self._task.context

    def __await__(self) -> Self:
        return self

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

    def throw(self, *error: Any) -> Any:
        return self._context.run(self._coroutine.throw, *error)

    def close(self) -> None:
        self._context.run(self._coroutine.close)

    def __getattr__(self, name: str) -> Any:
        """Such as `cr_frame`, by which Trio finds where a task waits."""
        return getattr(self._coroutine, name)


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
