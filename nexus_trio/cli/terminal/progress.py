"""A progress bar that appears only on a terminal, and only once the job has proved long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from .output import on_terminal

_SHOW_AFTER_SECONDS = 0.2


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount that is done."""
    show_at = time.monotonic() + _SHOW_AFTER_SECONDS
    update: Callable[[int], None] | None = None
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, update
        done += amount
        if update is not None:
            update(done)
        elif time.monotonic() >= show_at and on_terminal():
            update = stack.enter_context(_draw(label, done, total))

    with ExitStack() as stack:
        yield advance


@contextmanager
def _draw(label: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)
