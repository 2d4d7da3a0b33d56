"""`nexus-trio consume`."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import click
import trio

from .._util.errors import ConfigurationError, bare
from ..transports.dsn import parse_size
from .exits import ExitCode, report_error
from .monitoring.status import ServiceStatus
from .monitoring.systemd import notify_systemd
from .options import COUNT, SECONDS, SECONDS_OR_ZERO, Parsed, app_argument
from .running.alone import run_alone
from .running.container import available_memory
from .running.settings import Settings
from .running.symfony import EPILOG, SymfonyCommand, SymfonyFlags, symfony_options
from .terminal.screen import share_streams


def _parse_memory(text: str) -> int | float:
    """Bytes as an int, or a share as a float."""
    if not text.endswith("%"):
        return parse_size(text)
    if not re.fullmatch(r"\d+(\.\d+)? ?%", text) or not 0 < float(text[:-1]) <= 100:
        raise ValueError(f"expected a share between 0% and 100%, not {text!r}")
    return float(text[:-1]) / 100


def _parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d{1,5})", text)
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8080, not {text!r}")
    return match[1] or match[2], int(match[3])


def _option(*names: str, **settings: Any) -> Callable[[Any], Any]:
    """An option that may also come from its environment variable."""
    variable = "NEXUS_TRIO_" + names[-1].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_envvar=True, show_default=True, **settings)


@click.command(cls=SymfonyCommand, epilog=EPILOG)
@app_argument
@click.argument("names", nargs=-1)
@_option("-l", "--limit", type=COUNT, help="Stop after exactly this many messages.")
@_option(
    "-m", "--memory-limit", type=Parsed("size", _parse_memory),
    help="Stop at this much memory, such as 128M; or 80% of the container's, for all processes.",
)  # fmt: skip
@_option("-t", "--time-limit", type=SECONDS, help="Stop after this long.")
@_option("-f", "--failure-limit", type=COUNT, help="Stop after this many failed attempts.")
@_option("--sleep", type=SECONDS_OR_ZERO, default=0.1, help="How often to poll when idle.")
@_option("--until-empty", is_flag=True, help="Stop when nothing is ready, delayed or in flight.")
@_option(
    "--shutdown-timeout", type=SECONDS_OR_ZERO,
    help="How long a stop waits for running handlers. By default a signal waits 10 s, and a "
    "recycle at a limit waits for the handlers' own timeout.",
)  # fmt: skip
@_option(
    "--recycle-exit-code", type=click.IntRange(0, 255), default=0,
    help="The exit code at a limit, for managers that restart only on failure.",
)  # fmt: skip
@_option(
    "--processes", type=COUNT,
    help="Keep this many workers running, and replace each at its limits and on SIGHUP.",
)  # fmt: skip
@_option(
    "--health", type=Parsed("host:port", _parse_address),
    help="Serve /livez, /readyz, /metrics and /running there.",
)  # fmt: skip
@_option("--log-format", type=click.Choice(["plain", "json"]), default="plain", help="How to log.")
@symfony_options
@click.pass_context
def consume(ctx: click.Context, /, **options: Any) -> None:
    """Handle messages until a limit or a signal.

    NAMES are the endpoints to consume, in strict priority order. Without them, all but those with
    consume=False are consumed side by side.

    SIGTERM and Ctrl-C let the running handlers finish. A second Ctrl-C stops at once. SIGUSR1
    prints the actor tree and where each task waits.
    """
    if isinstance(share := options["memory_limit"], float):
        total = share * available_memory()
        options["memory_limit"] = max(int(total / (options["processes"] or 1)), 1)
    flags = SymfonyFlags.take_from(options)
    flags.set_environment()
    settings = Settings(**options, symfony=flags)
    if ctx.obj is not None:
        ctx.obj.logs = settings.logging
    try:
        code = _run(settings)
    except Exception as error:
        code = report_error(bare(error), as_json=settings.log_format == "json")
    ctx.exit(code)


def _run(settings: Settings) -> int:
    service = ServiceStatus(alone=settings.processes is None)
    with ExitStack() as stack:
        stack.enter_context(notify_systemd(service))
        if settings.health is not None:
            from .monitoring.server import serve_health  # slow to import, and often unused

            stack.enter_context(serve_health(*settings.health, service))
        if settings.processes is None:
            return settings.recycle_exit_code if run_alone(settings, service) else ExitCode.OK
        if settings.recycle_exit_code:
            raise ConfigurationError(
                "--recycle-exit-code does not go with --processes, whose parent replaces workers"
            )
        from .fleet.parent import Parent

        # The workers write to the same streams, and it is they who report a closed one.
        with share_streams(on_closed=lambda: None), settings.logging():
            return trio.run(Parent(settings, service).run)
