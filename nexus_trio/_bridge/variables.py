"""Context variables across threads, which cannot be in one context at the same time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context


def set_variables(context: Context) -> None:
    for variable, value in context.items():
        variable.set(value)


@contextmanager
def variables_of(context: Context) -> Iterator[None]:
    """Within the block, each variable has the value that it has in `context`."""
    with ExitStack() as undo:
        for variable, value in context.items():
            undo.callback(variable.reset, variable.set(value))
        yield
