"""A command's results on standard output."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import TextIO

import click

from ..._util.errors import ConfigurationError, NexusError, printable


class OutputClosed(Exception):
    """Nobody reads standard output any more, as after `| head`."""


def emit(text: str, end: str = "\n") -> None:
    """Print at once. Unlike a `BrokenPipeError`, `OutputClosed` cannot come from a socket."""
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise OutputClosed from None
        raise NexusError(f"cannot write to standard output: {error.strerror}") from None


def discard(stream: TextIO) -> None:
    """Send `stream` nowhere, or Python complains when it flushes the rest at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def on_terminal() -> bool:
    """Whether a line on standard error can be drawn over."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def output_width() -> int | None:
    """The columns of the terminal, if standard output is one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def printable_lines(text: str, indent: str = "") -> str:
    """Like `printable`, for text whose line breaks are meant."""
    return "\n".join(indent + printable(line) for line in text.rstrip("\n").split("\n"))


def confirm_removal(amount: str) -> None:
    # With standard error elsewhere, nobody would see the question.
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise ConfigurationError(
            f"this would remove {amount}, and there is no terminal to ask on; add --force"
        )
    try:
        agreed = click.confirm(f"Remove {amount} for good?", err=True)
    except click.Abort:  # Ctrl-C or Ctrl-D
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise NexusError("not confirmed. Nothing was removed")


def columns(rows: Sequence[Sequence[object]], width: int | None = None) -> list[str]:
    """The lines of a table, each column as wide as it needs. A line is cut to `width`."""
    from rich.cells import cell_len, set_cell_size  # it would slow every worker's start

    cells = [[printable(str(cell)) for cell in each] for each in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = ["  ".join(map(set_cell_size, each, widths)).rstrip() for each in cells]
    return lines if width is None else [cut_to(line, width) for line in lines]


def cut_to(text: str, width: int) -> str:
    from rich.cells import cell_len, set_cell_size

    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
