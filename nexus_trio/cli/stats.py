"""`nexus-trio stats`."""

import json

import attrs
import click

from ..messenger.transport import Transport
from .app import load_worker_quietly
from .endpoints import require_no_errors, visit
from .options import app_argument, format_option
from .output import emit, row


@click.command()
@app_argument
@format_option
def stats(app: str, format: str) -> None:
    """Count the messages of every endpoint."""
    worker = load_worker_quietly(app)
    counts: dict[str, dict[str, object]] = {}

    async def count(name: str, transport: Transport) -> None:
        counts[name] = attrs.asdict(await transport.statistics())

    errors = visit(worker, worker.endpoints, count)
    if format == "json":
        found = {n: counts.get(n) or {"error": str(errors[n])} for n in worker.endpoints}
        emit(json.dumps({"transports": found}))
    else:
        widths = (max(12, *map(len, worker.endpoints)), 9, 9, 9, 0)
        emit(row(["TRANSPORT", "READY", "DELAYED", "IN FLIGHT", "FAILED"], widths))
        for name in worker.endpoints:
            emit(row([name, *(counts[name].values() if name in counts else "????")], widths))
    require_no_errors(errors)
