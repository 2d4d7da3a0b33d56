"""The flags of Symfony's `messenger:consume` and `bin/console` that `consume` also takes."""

import os
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar

import attrs
import click

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...transports.opening import parse_dsn
from ...worker.endpoint import choose_endpoint
from ...worker.worker import Worker
from ..options import COUNT, SECONDS_OR_ZERO, TEXT

logger = Logger("nexus_trio.cli")

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = [
    click.option("--all", is_flag=True, help="Consume every endpoint, the first declared first."),
    click.option(
        "--exclude-receivers", type=TEXT, multiple=True, metavar="NAME",
        help="With --all: leave this endpoint out. May be repeated.",
    ),
    click.option(
        "--queues", type=TEXT, multiple=True, metavar="NAME",
        help="On RabbitMQ: consume only this queue of the DSN's. May be repeated.",
    ),
    click.option("-e", "--env", type=TEXT, help="Set APP_ENV before APP is imported."),
    click.option("--no-debug", is_flag=True, help="Set APP_DEBUG=0 before APP is imported."),
    click.option("-q", "--quiet", "--silent", is_flag=True, help="Log only warnings and errors."),
    click.option("--ansi/--no-ansi", default=True, help="Show the live line on a terminal."),
    click.option(
        "--keepalive", type=SECONDS_OR_ZERO, is_flag=False, flag_value="5", hidden=True
    ),
    click.option("--fetch-size", type=COUNT, hidden=True),
    click.option("--no-reset", is_flag=True, hidden=True),
    click.option("-b", "--bus", type=TEXT, hidden=True),
    click.option("-v", "--verbose", count=True, hidden=True),
    click.option("-n", "--no-interaction", is_flag=True, hidden=True),
]  # fmt: skip

_WHY_NO_EFFECT = {
    "--keepalive": "leases are always renewed",
    "--fetch-size": "the size of a fetch follows the handlers' speed",
    "--no-reset": "there are no services to reset",
    "--bus": "a message's type alone chooses its handler",
    "--verbose": "there is no log line for each message",
    "--no-interaction": "nothing is asked",
}

EPILOG = f"Symfony's {', '.join(_WHY_NO_EFFECT)} are accepted, and have no effect."


def symfony_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class SymfonyCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # These two take a value only after "=", which click cannot express.
        args = [re.sub(r"^(--no-reset|--verbose)=\d+$", r"\1", arg) for arg in args]
        return super().parse_args(ctx, args)


@attrs.frozen(kw_only=True)
class SymfonyFlags:
    all: bool
    exclude_receivers: tuple[str, ...]
    queues: tuple[str, ...]
    env: str | None
    no_debug: bool
    quiet: bool
    ansi: bool
    keepalive: float | None
    fetch_size: int | None
    no_reset: bool
    bus: str | None
    verbose: int
    no_interaction: bool

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        return cls(**{name: options.pop(name) for name in attrs.fields_dict(cls)})

    def set_environment(self) -> None:
        """As `bin/console` does, so that the user's module can choose its DSNs by them."""
        if self.env is not None:
            os.environ["APP_ENV"] = self.env
        if self.no_debug:
            os.environ["APP_DEBUG"] = "0"

    def choose_names(self, worker: Worker, names: tuple[str, ...]) -> tuple[str, ...]:
        """The endpoints in priority order. An empty result means all, side by side."""
        if not self.all:
            if self.exclude_receivers:
                raise ConfigurationError("--exclude-receivers works only together with --all")
            return names
        if names:
            raise ConfigurationError("give either the names of endpoints or --all, not both")
        excluded = [choose_endpoint(worker.endpoints, name) for name in self.exclude_receivers]
        if not (chosen := tuple(name for name in _consumable(worker) if name not in excluded)):
            raise ConfigurationError("--all leaves no endpoint to consume")
        return chosen

    def limit_queues(self, worker: Worker, names: tuple[str, ...]) -> None:
        if not self.queues:
            return
        for name in names or _consumable(worker):
            endpoint = worker.endpoints[choose_endpoint(worker.endpoints, name)]
            if endpoint.forward_to is not None:
                continue
            if (scheme := parse_dsn(endpoint.dsn).scheme) not in ("amqp", "amqps"):
                raise ConfigurationError(
                    f"--queues chooses among the queues of an amqp:// endpoint, but {name!r} is "
                    f"{scheme}://, and all of it would be consumed; name only AMQP endpoints"
                )
            options = {**(endpoint.options or {}), "only_queues": list(self.queues)}
            worker.endpoints[name] = attrs.evolve(endpoint, options=options)

    def log_flags_without_effect(self) -> None:
        given = [
            f"{flag} ({why})"
            for flag, why in _WHY_NO_EFFECT.items()
            if getattr(self, flag.removeprefix("--").replace("-", "_"))
        ]
        if given:
            logger.info("These flags have no effect here: %s", ", ".join(given))


def _consumable(worker: Worker) -> list[str]:
    return [name for name, endpoint in worker.endpoints.items() if endpoint.consume]
