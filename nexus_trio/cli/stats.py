"""`nexus-trio stats`."""

import json

import attrs
import click

from .app import load_worker_quietly, run_connected
from .options import app_argument, format_option
from .output import emit, row

_WIDTHS = (12, 9, 9, 9, 0)


@click.command()
@app_argument
@format_option
def stats(app: str, format: str) -> None:
    """Count the messages in the queue."""
    worker = load_worker_quietly(app)
    transports = {"default": attrs.asdict(run_connected(worker, lambda it: it.statistics()))}
    if format == "json":
        emit(json.dumps({"transports": transports}))
        return
    emit(row(["TRANSPORT", "READY", "DELAYED", "IN FLIGHT", "FAILED"], _WIDTHS))
    for name, counts in transports.items():
        emit(row([name, *counts.values()], _WIDTHS))
