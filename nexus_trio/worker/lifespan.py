"""Entering the user's lifespan, whether it is async or not."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import Context, copy_context
from typing import Any, TypeAlias

import trio

from .._bridge.turns import thread_turn
from .._util.errors import ConfigurationError

Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]]


def open_lifespan(lifespan: Lifespan | None) -> AbstractAsyncContextManager[Any]:
    if lifespan is None:
        return nullcontext()
    try:
        inspect.signature(lifespan).bind()
    except TypeError:
        manager = None
    else:
        manager = None if inspect.iscoroutinefunction(lifespan) else lifespan()
    if isinstance(manager, AbstractAsyncContextManager):
        return manager
    if isinstance(manager, AbstractContextManager):
        return _in_own_thread(manager)
    raise ConfigurationError(
        "the lifespan must be a function of no arguments, "
        "decorated with contextlib's @asynccontextmanager or @contextmanager"
    )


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
            with _variables_of(context):
                yield state
        except BaseException as error:
            await call(manager.__exit__, type(error), error, error.__traceback__)
            raise
        await call(manager.__exit__, None, None, None)


@contextmanager
def _variables_of(context: Context) -> Iterator[None]:
    """Handlers see the context variables that the lifespan has set, as with an async one."""
    with ExitStack() as undo:
        for variable, value in context.items():
            undo.callback(variable.reset, variable.set(value))
        yield
