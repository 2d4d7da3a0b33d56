"""`nexus-trio pause` and `nexus-trio resume`."""

from collections.abc import Awaitable, Callable
from typing import Any

import click

from ..._util.errors import ConfigurationError, printable
from ...messenger.pauses import Paused
from ...messenger.state import no_state
from ...messenger.transport import Transport
from ...messenger.type_names import type_name
from ...worker.endpoint import choose_endpoint
from ..app import load_worker_quietly
from ..endpoints import handled_endpoints, require_no_errors, visit
from ..options import app_argument, endpoint_option, type_option
from ..terminal.output import emit


def _options(command: Callable[..., None]) -> Any:
    return click.command()(app_argument(type_option(endpoint_option(command))))


@_options
def pause(app: str, type: str | None, name: str | None) -> None:
    """Have every worker stop starting messages, until they are resumed."""
    _change(app, type, name, Transport.pause)


@_options
def resume(app: str, type: str | None, name: str | None) -> None:
    """Undo a pause. Without --type, it undoes all of them."""
    _change(app, type, name, Transport.resume)


def _change(
    app: str,
    type: str | None,
    name: str | None,
    change: Callable[[Transport, str | None], Awaitable[Paused]],
) -> None:
    worker = load_worker_quietly(app)
    endpoints, known = worker.endpoints, [type_name(cls) for cls in worker.types]
    # A misspelt name would pause nothing, and say that it had.
    if change is Transport.pause and type is not None and type not in known:
        raise ConfigurationError(f"no handler takes {type!r}; the types are: {', '.join(known)}")
    names = handled_endpoints(worker, name) or [choose_endpoint(endpoints, None)]
    for each in names:
        if not endpoints[each].keeps_state:
            raise no_state("a pause", f"that of the endpoint {each!r}")

    paused: dict[str, Paused] = {}

    async def apply(name: str, transport: Transport) -> None:
        paused[name] = await change(transport, type)

    errors = visit(worker, names, apply)
    for each, now in paused.items():  # only now, since a closed output ends the command
        emit(printable(f"Paused on {each}: {now}"))
    require_no_errors(errors)
