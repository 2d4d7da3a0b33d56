"""Context managers that go around every call of a handler."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
)
from contextvars import Context
from functools import partial
from typing import Any, TypeAlias

from .._bridge.hosted import HostedLoop
from .._util.errors import ConfigurationError
from .context import HandlerContext
from .signatures import name_of

Middleware: TypeAlias = Callable[
    [Any, HandlerContext[Any]], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
]
#: From a handler's thread: await a function's result on the loop, in the call's context.
OnLoop: TypeAlias = Callable[..., Any]

_EXAMPLE = "a function of (message, ctx), decorated with @asynccontextmanager or @contextmanager"


def checked_middleware(given: Sequence[Middleware]) -> tuple[Middleware, ...]:
    if not isinstance(given, list | tuple):
        raise ConfigurationError("middleware takes a list: Worker(dsn, middleware=[transaction])")
    undecorated = (
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
        inspect.isgeneratorfunction,
    )
    for each in given:
        try:
            inspect.signature(each).bind(None, None)
            usable = not any(test(each) for test in undecorated)
        except TypeError:
            usable = False
        if not usable:
            raise ConfigurationError(f"the middleware {name_of(each)} must be {_EXAMPLE}")
    return tuple(given)


def is_known_async(middleware: Middleware) -> bool:
    """Any other may block, or belong to a thread, as soon as it is called."""
    return inspect.isasyncgenfunction(inspect.unwrap(middleware))


def entered_on(host: HostedLoop, middleware: Middleware) -> Middleware:
    """For use from Trio or a thread: what it makes is entered on that loop, if it is async."""

    def make(message: Any, ctx: HandlerContext[Any]) -> Any:
        made = _require_manager(middleware, middleware(message, ctx))
        is_async = is_known_async(middleware) or not isinstance(made, AbstractContextManager)
        return host.entered(made) if is_async else made

    return make


async def enter_on_loop(
    stack: AsyncExitStack, chain: Sequence[Middleware], message: Any, ctx: HandlerContext[Any]
) -> None:
    for middleware in chain:
        manager = _require_manager(middleware, middleware(message, ctx))
        if isinstance(manager, AbstractAsyncContextManager):
            await stack.enter_async_context(manager)
        else:
            stack.enter_context(manager)


def enter_in_thread(
    stack: ExitStack,
    chain: Sequence[Middleware],
    message: Any,
    ctx: HandlerContext[Any],
    context: Context,
    on_loop: OnLoop,
) -> None:
    """The thread is in `context` only for each step, so that the loop can enter it in between."""
    for middleware in chain:
        manager = _require_manager(middleware, context.run(middleware, message, ctx))
        if isinstance(manager, AbstractContextManager):
            context.run(manager.__enter__)
            leave: Callable[..., Any] = manager.__exit__
            stack.push(partial(context.run, leave))
        else:
            on_loop(manager.__aenter__)
            stack.push(partial(on_loop, manager.__aexit__))


def _require_manager(middleware: Middleware, made: Any) -> Any:
    if not isinstance(made, AbstractContextManager | AbstractAsyncContextManager):
        raise ConfigurationError(
            f"the middleware {name_of(middleware)} returned {type(made).__name__}, "
            f"not a context manager; it must be {_EXAMPLE}"
        )
    return made
