"""A nursery for `open_*` functions, whose callers did not ask for exception groups."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .errors import bare


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """Like `trio.open_nursery`, but a lone exception comes out as itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        _, failures = group.split(trio.Cancelled)  # cancellation comes again by itself
        error = bare(failures or group)
        if isinstance(error, BaseExceptionGroup):
            raise
    else:
        return
    # Raised outside the `except`, and with its own context, so that the group leaves no trace.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context, failures
