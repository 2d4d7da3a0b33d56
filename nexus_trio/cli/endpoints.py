"""Visiting a worker's endpoints in turn, so that a broken one does not hide the others."""

from collections.abc import Awaitable, Callable, Iterable

import trio

from .._util.errors import ConfigurationError, NexusError, bare
from ..messenger.transport import Transport
from ..worker.endpoint import choose_endpoint
from ..worker.worker import Worker
from .terminal.logs import default_logging

Job = Callable[[str, Transport], Awaitable[None]]


def visit(worker: Worker, names: Iterable[str], job: Job) -> dict[str, NexusError]:
    """Run `job` on each endpoint, and return the errors by name. A lone endpoint's is raised."""

    async def connected(name: str) -> None:
        async with worker.connect(name) as transport:
            await job(name, transport)

    errors = {}
    with default_logging():
        for name in names:
            try:
                trio.run(connected, name)
            except Exception as raised:
                if len(worker.endpoints) == 1 or not isinstance(error := bare(raised), NexusError):
                    raise
                errors[name] = error
    return errors


def handled_endpoints(worker: Worker, name: str | None) -> list[str]:
    """The one that is named, or else those whose messages the worker's own handlers take."""
    if name is not None:
        return [choose_endpoint(worker.endpoints, name)]
    return [n for n, each in worker.endpoints.items() if each.consume and not each.forward_to]


def require_no_errors(errors: dict[str, NexusError]) -> None:
    if errors:
        usage = all(isinstance(error, ConfigurationError) for error in errors.values())
        text = "; ".join(f"endpoint {name!r}: {error}" for name, error in errors.items())
        raise (ConfigurationError if usage else NexusError)(text)
