"""`nexus-trio failed show|retry|remove`. Each holds one page of a store at a time."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from ..._util.errors import printable
from ...messenger.failed import FailedStore
from ...worker.worker import Worker
from ..app import load_worker_quietly
from ..options import TEXT, app_argument, endpoint_option, format_option
from ..terminal.output import confirm_removal, count_of, emit, output_width
from .listings import DetailListing, JsonListing, Listing
from .selection import Page, Selection, Walk


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """One for each field of `Selection`."""
    for add in (
        endpoint_option,
        click.option("--error", type=TEXT, help="Only those whose error contains this."),
        click.option("--type", type=TEXT, metavar="NAME", help="Only those of this type."),
        click.option("--all", "everything", is_flag=True, help="Every parked message."),
        click.argument("ids", nargs=-1),
    ):
        command = add(command)
    return command


@click.group()
def failed() -> None:
    """Show, requeue or delete parked messages."""


@failed.command()
@app_argument
@selection_options
@format_option
def show(app: str, format: str, **choice: Any) -> None:
    """List the parked messages, or show some in full."""
    from .table import TableListing  # it loads rich, which would slow every worker's start

    selection = _select(choice, required=False)
    worker = load_worker_quietly(app)
    walk, named = Walk(worker, selection), len(worker.endpoints) > 1
    listing: Listing
    if format == "json":
        listing = JsonListing()
    else:
        listing = DetailListing(named) if selection.ids else TableListing(named, output_width())

    async def add(name: str, store: FailedStore, page: Page) -> int:
        listing.add(name, page)
        return len(page)

    walk.run(add)
    listing.finish()
    walk.require_complete()
    if format == "table" and not walk.counts:
        emit("No parked message matches" if selection.filtered else "No messages are parked")


@failed.command()
@app_argument
@selection_options
def retry(app: str, **choice: Any) -> None:
    """Put parked messages back in the queue."""
    selection = _select(choice, required=True)
    walk = Walk(load_worker_quietly(app), selection)
    walk.run(lambda name, store, page: store.requeue(page))
    emit(f"Requeued {_amount(walk)}")
    walk.require_complete()


@failed.command()
@app_argument
@selection_options
@click.option("--force", is_flag=True, help="Do not ask first.")
def remove(app: str, force: bool, **choice: Any) -> None:
    """Delete parked messages for good, after asking."""
    selection = _select(choice, required=True)
    worker = load_worker_quietly(app)
    walk = Walk(worker, selection)
    if force:
        walk.run(lambda name, store, page: store.remove(page))
    else:
        _remove_if_confirmed(worker, selection, walk)
    emit(f"Removed {_amount(walk)}")
    walk.require_complete()


def _remove_if_confirmed(worker: Worker, selection: Selection, removal: Walk) -> None:
    """Count, ask, and remove what was counted: workers go on parking while the person thinks."""
    # A temporary database keeps the list on disk. The time tells two parkings of one id apart.
    with closing(sqlite3.connect("")) as counted:
        counted.execute("CREATE TABLE seen (name, id, at, UNIQUE (name, id, at))")

        async def count(name: str, store: FailedStore, page: Page) -> int:
            rows = [(name, message.id, message.failed_at) for message in page]
            counted.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?, ?)", rows)
            return len(page)

        async def remove_counted(name: str, store: FailedStore, page: Page) -> int:
            query = "SELECT 1 FROM seen WHERE name = ? AND id = ? AND at = ?"
            seen = [m for m in page if counted.execute(query, (name, m.id, m.failed_at)).fetchone()]
            return await store.remove(seen) if seen else 0

        census = Walk(worker, selection)
        census.run(count)
        if not census.counts:
            census.require_complete()
            return
        confirm_removal(_amount(census))
        removal.run(remove_counted)
        removal.errors |= census.errors


def _select(choice: dict[str, Any], *, required: bool) -> Selection:
    selection = Selection(**choice)
    if selection.ids and selection.everything:
        raise click.UsageError("give either the ids of parked messages or --all")
    if required and not (selection.ids or selection.everything or selection.filtered):
        raise click.UsageError("give the ids of parked messages, --type, --error or --all")
    return selection


def _amount(walk: Walk) -> str:
    text = count_of(walk.counts.total(), "message")
    if len(walk.names) > 1 and walk.counts:
        text += f" ({', '.join(f'{name}: {count}' for name, count in walk.counts.items())})"
    return printable(text)
