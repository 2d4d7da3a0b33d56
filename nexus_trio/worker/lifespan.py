"""Entering the user's lifespan, whether it is async or not."""

import inspect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from contextvars import copy_context
from typing import Any, TypeAlias

import trio

from .._bridge.hosted import HostedLoop
from .._bridge.turns import thread_turn
from .._bridge.variables import variables_of
from .._util.errors import ConfigurationError
from .loops import explaining

Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]]


async def enter_lifespan(
    stack: AsyncExitStack, lifespan: Lifespan | None, host: HostedLoop | None
) -> Any:
    """Returns its value. `host` is the loop of an async one, unless that is Trio's."""
    if lifespan is None:
        return None

    async def make() -> object:
        return lifespan() if _can_be_called(lifespan) else None

    stack.enter_context(explaining(host))  # a lazy client first needs its loop when it is closed
    manager = await (make() if host is None else host.call(make, lasts=True))
    if isinstance(manager, AbstractAsyncContextManager):
        return await stack.enter_async_context(
            manager if host is None else host.entered(manager, lasts=True)
        )
    if isinstance(manager, AbstractContextManager):
        return await stack.enter_async_context(_in_own_thread(manager))
    raise ConfigurationError(
        "the lifespan must be a function of no arguments, "
        "decorated with contextlib's @asynccontextmanager or @contextmanager"
    )


def _can_be_called(lifespan: Lifespan) -> bool:
    try:
        inspect.signature(lifespan).bind()
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(lifespan)


@asynccontextmanager
async def _in_own_thread(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    """Off the loop, since it may block; and one thread for both ends, as some resources demand."""
    context = copy_context()
    with ThreadPoolExecutor(1, "lifespan") as thread:

        async def call(function: Callable[..., Any], *args: object) -> Any:
            with trio.CancelScope(shield=True):
                async with thread_turn():
                    call = thread.submit(context.run, function, *args)
                    await trio.to_thread.run_sync(call.exception)
            return call.result()

        state = await call(manager.__enter__)
        try:
            with variables_of(context):  # handlers see what it has set, as with an async one
                yield state
        except BaseException as error:
            await call(manager.__exit__, type(error), error, error.__traceback__)
            raise
        await call(manager.__exit__, None, None, None)
