"""The `nexus-trio` command."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import click

from .consume import consume
from .exits import ReportingGroup
from .on_call.pausing import pause, resume
from .on_call.queued import peek, purge
from .on_call.stats import stats
from .parked.failed import failed
from .running.deadline import guard_exit
from .schema import schema
from .sending.send import send

__all__ = ["main", "run"]


@click.group(
    cls=ReportingGroup,
    commands=[consume, send, stats, peek, purge, pause, resume, failed, schema],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="nexus-trio", message="nexus-trio %(version)s")
def main() -> None:
    """Run a message worker, and look after its queue.

    APP is module:name, such as orders:worker, and is found from the current folder.
    """


def run() -> None:
    """`main`, as a whole process."""
    gc.freeze()  # so that no collection goes through our modules, which shortens a command by 0.1 s
    process = SimpleNamespace(logs=nullcontext)  # `consume` puts its log format here
    try:
        main(prog_name="nexus-trio", obj=process)
    finally:
        guard_exit(process.logs)
