"""The exit codes, and how an error becomes one."""

import enum
import logging
import traceback
from typing import Any

import click

from .._util.errors import ConfigurationError, NexusError, bare, printable
from .terminal.logs import JsonFormatter
from .terminal.output import OutputClosed, printable_lines


class ExitCode(enum.IntEnum):
    OK = 0
    FATAL = 1
    USAGE = 2
    FORCED = 3


class ReportingGroup(click.Group):
    """Shows our own errors as one line, and any other with its traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
            raise
        except click.UsageError as error:  # it may quote an argument
            raise click.UsageError(printable(error.format_message()), error.ctx) from None
        except Exception as error:
            ctx.exit(report_error(bare(error)))


def report_error(error: BaseException, *, as_json: bool = False) -> ExitCode:
    if isinstance(error, OutputClosed):
        return ExitCode.OK  # the reader has all that it wants
    if as_json:
        trace = None if isinstance(error, NexusError) else (type(error), error, error.__traceback__)
        record = logging.LogRecord("nexus_trio.cli", logging.ERROR, "", 0, "%s", (error,), trace)
        click.echo(JsonFormatter().format(record), err=True)
    elif isinstance(error, NexusError):
        click.echo(f"Error: {printable(str(error))}", err=True)
    else:
        text = "".join(traceback.format_exception(error))
        click.echo(printable_lines(text), err=True)
    return ExitCode.USAGE if isinstance(error, ConfigurationError) else ExitCode.FATAL
