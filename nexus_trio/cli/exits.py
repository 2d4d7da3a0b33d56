"""The exit codes, and how an error becomes one."""

import enum
import traceback
from typing import Any

import click

from ..actors.errors import ConfigurationError, NexusError, bare, printable
from .output import OutputClosed, printable_lines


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
        except OutputClosed:
            ctx.exit(ExitCode.OK)  # the reader has all that it wants
        except Exception as error:
            ctx.exit(_report(bare(error)))


def _report(error: BaseException) -> ExitCode:
    if isinstance(error, NexusError):
        click.echo(f"Error: {printable(str(error))}", err=True)
    else:
        text = "".join(traceback.format_exception(error))
        click.echo(printable_lines(text), err=True)
    return ExitCode.USAGE if isinstance(error, ConfigurationError) else ExitCode.FATAL
