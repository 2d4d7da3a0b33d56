"""The choice of loop for a program's own code, and what to say when code is on the wrong one."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, TypeAlias

import trio

from .._bridge.hosted import HostedLoop, open_hosted_loop
from .._util.errors import ConfigurationError, describe
from .._util.logs import Logger, duration
from .stacks import asyncio_stack, is_users

logger = Logger("nexus_trio.worker")

LoopName: TypeAlias = Literal["trio", "asyncio"]

_CANCEL_SECONDS = 1
_TASKS_SHOWN = 3
# What Python and each library say when it is used from the other's task.
_NEEDS_ASYNCIO = (
    "no running event loop",
    "no running loop",
    "no current event loop",
    "trio.run received unrecognized yield message",
    "should be used inside a task",
)
_NEEDS_TRIO = ("must be called from async context", "Task got bad yield")


@asynccontextmanager
async def open_loop(name: LoopName) -> AsyncIterator[HostedLoop | None]:
    """Gives `None` for Trio's, which is running already."""
    if name == "trio":
        yield None
        return
    async with open_hosted_loop() as host:
        try:
            yield host
        finally:
            with trio.CancelScope(shield=True):
                await host.call(lambda: _cancel(asyncio.all_tasks(), "the end of the lifespan"))
            if count := len(host.loop.threads.unfinished):
                logger.warning("Waiting for %d thread(s) that asyncio code has left running", count)


@asynccontextmanager
async def ending_stray_tasks(host: HostedLoop | None) -> AsyncIterator[None]:
    """Cancels the tasks that the program's code started in the block, before their pools close.

    Those that a library or a `TaskGroup` started are left for the lifespan to end.
    """
    if host is None:
        yield
        return

    async def cancel() -> None:
        started = host.loop.started_tasks()
        strays = [t for t, origin in started if not origin.call.lasts and is_users(origin.module)]
        await _cancel(strays, "the last handler")

    try:
        yield
    finally:
        with trio.CancelScope(shield=True):
            await host.call(cancel)


async def _cancel(given: Iterable[asyncio.Task[Any]], after: str) -> None:
    if not (tasks := sorted(set(given) - {asyncio.current_task()}, key=asyncio.Task.get_name)):
        return
    stacks = dict.fromkeys(map(asyncio_stack, tasks))
    logger.warning(
        "Cancelling %d asyncio task(s) that still ran after %s, at:\n%s",
        len(tasks), after, "\n".join(list(stacks)[:_TASKS_SHOWN]).rstrip(),
    )  # fmt: skip
    for task in tasks:
        task.cancel()
    if stubborn := (await asyncio.wait(tasks, timeout=_CANCEL_SECONDS))[1]:
        logger.error(
            "%d asyncio task(s) did not end within %s of being cancelled",
            len(stubborn), duration(_CANCEL_SECONDS),
        )  # fmt: skip


def explained(error: BaseException, host: HostedLoop | None) -> BaseException:
    """`error`; or if it comes from a library for the other loop, one that names the cure."""
    signs, cure = (
        (_NEEDS_ASYNCIO, 'asyncio, but runs on Trio: use Worker(..., loop="asyncio")')
        if host is None
        else (_NEEDS_TRIO, 'Trio, but runs on asyncio: leave out loop="asyncio", or use asyncio')
    )
    for each in _with_causes(error):
        if type(each) in (RuntimeError, TypeError) and any(s in describe(each) for s in signs):
            better = ConfigurationError(f"this code is written for {cure}")
            better.__cause__ = error
            return better
    return error


@contextmanager
def explaining(host: HostedLoop | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (better := explained(error, host)) is error:
            raise
        raise better from error


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        inner = each.exceptions[:1] if isinstance(each, BaseExceptionGroup) else [each.__cause__]
        errors += [e for e in inner if e is not None and all(e is not seen for seen in errors)]
