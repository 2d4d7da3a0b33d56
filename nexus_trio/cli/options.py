"""The arguments, options and kinds of value that commands share."""

import math
from collections.abc import Callable

import click

from ..transports.dsn import parse_seconds


class Parsed(click.ParamType):  # type: ignore[type-arg]  # click 8.2's is not generic
    """A value that `parse` reads. Its `ValueError` becomes a usage error naming the option."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> object:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _parse_seconds_or_zero(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expected a number of seconds of 0 or more, not {text!r}")
    return seconds


def _parse_text(text: str) -> str:
    if not text:  # an unset shell variable must not come to mean "everything"
        raise ValueError("it must not be empty")
    return text


def _parse_type(text: str) -> str:
    try:
        _parse_text(text).encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8") from None
    return text


TEXT = Parsed("text", _parse_text)
COUNT = Parsed("count", _parse_count)
SECONDS = Parsed("seconds", parse_seconds)
SECONDS_OR_ZERO = Parsed("seconds", _parse_seconds_or_zero)

app_argument = click.argument("app")
format_option = click.option(
    "--format",
    type=click.Choice(["table", "json"]),
    default="table",
    show_default=True,
    help="A table for people, or JSON for programs.",
)
#: How long a command reads a queue. It should answer in 1 s, and starting takes half of that.
_SCAN_SECONDS = 0.2
full_option = click.option(
    "--full",
    "scan_seconds",
    is_flag=True,
    callback=lambda _ctx, _param, full: None if full else _SCAN_SECONDS,
    help="Read the whole queue if the answer needs it, however long that takes.",
)
type_option = click.option(
    "--type", type=Parsed("text", _parse_type), help="Only messages of this type."
)
# Symfony's commands, and our JSON, call an endpoint a transport.
endpoint_option = click.option(
    "--endpoint", "--transport", "name", type=TEXT, metavar="NAME", help="Only this endpoint."
)
