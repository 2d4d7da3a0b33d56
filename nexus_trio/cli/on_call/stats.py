"""`nexus-trio stats`."""

import json
from functools import partial

import click

from ...messenger.transport import Transport
from ..app import load_worker_quietly
from ..endpoints import require_no_errors, visit
from ..options import app_argument, format_option, full_option
from ..terminal.output import emit
from .survey import Survey, as_json, as_table, survey


@click.command()
@app_argument
@click.option("--by-type", is_flag=True, help="Also count each message type.")
@click.option("--watch", is_flag=True, help="Count again every second, and show the trend.")
@full_option
@format_option
def stats(app: str, by_type: bool, watch: bool, scan_seconds: float | None, format: str) -> None:
    """Count the messages of every endpoint, and show what is paused and scheduled."""
    worker = load_worker_quietly(app)
    ask = partial(survey, worker, by_type=by_type, scan_seconds=scan_seconds)
    if watch:
        from .watch import keep_watching  # it loads rich, which would slow every worker's start

        keep_watching(worker, ask, in_json=format == "json")
        return
    found: dict[str, Survey] = {}

    async def count(name: str, transport: Transport) -> None:
        found[name] = await ask(name, transport)

    errors = visit(worker, worker.endpoints, count)
    surveys = {name: found.get(name) or errors[name] for name in worker.endpoints}
    emit(json.dumps(as_json(surveys)) if format == "json" else "\n".join(as_table(surveys)))
    require_no_errors(errors)
