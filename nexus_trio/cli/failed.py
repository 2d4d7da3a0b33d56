"""`nexus-trio failed show|retry|remove`. Each holds one page of the store at a time."""

from collections.abc import Awaitable, Callable, Sequence

import click

from ..actors.errors import NexusError
from ..messenger.failed import FailedMessage, FailedStore
from ..messenger.transport import Transport
from .app import load_worker_quietly, run_connected
from .listings import DetailListing, JsonListing, Listing, TableListing
from .options import app_argument, format_option
from .output import count_of, emit

Page = Sequence[FailedMessage]
PageAction = Callable[[FailedStore, Page], Awaitable[int]]

ids_argument = click.argument("ids", nargs=-1)
all_option = click.option("--all", "everything", is_flag=True, help="Every parked message.")


@click.group()
def failed() -> None:
    """Show, retry or remove parked messages."""


@failed.command()
@app_argument
@ids_argument
@all_option
@format_option
def show(app: str, ids: tuple[str, ...], everything: bool, format: str) -> None:
    """List the parked messages, or show some in full."""
    _require_choice(ids, everything or not ids)
    listing: Listing = (
        JsonListing() if format == "json" else DetailListing() if ids else TableListing()
    )

    async def add(store: FailedStore, page: Page) -> int:
        listing.add(page)
        return len(page)

    _, missing = _for_each_page(app, ids, add)
    listing.finish()
    _require_found(missing)


@failed.command()
@app_argument
@ids_argument
@all_option
def retry(app: str, ids: tuple[str, ...], everything: bool) -> None:
    """Put parked messages back in the queue."""
    _require_choice(ids, everything)
    count, missing = _for_each_page(app, ids, lambda store, page: store.requeue(page))
    emit(f"Requeued {count_of(count, 'message')}")
    _require_found(missing)


@failed.command()
@app_argument
@ids_argument
@all_option
def remove(app: str, ids: tuple[str, ...], everything: bool) -> None:
    """Delete parked messages for good."""
    _require_choice(ids, everything)
    count, missing = _for_each_page(app, ids, lambda store, page: store.remove(page))
    emit(f"Removed {count_of(count, 'message')}")
    _require_found(missing)


def _for_each_page(app: str, ids: Sequence[str], action: PageAction) -> tuple[int, list[str]]:
    """Act on `ids`, or on all if there are none. Returns the count, and the ids not found."""
    wanted = set(ids)

    async def job(transport: Transport) -> tuple[int, list[str]]:
        count, missing = 0, dict.fromkeys(ids)
        async with transport.open_failed(ids or None) as store:
            async for page in store:
                # A store may read "07" as 7, and what is called missing must not be touched.
                if chosen := [each for each in page if not wanted or each.id in wanted]:
                    count += await action(store, chosen)
                for message in chosen:
                    missing.pop(message.id, None)
        return count, list(missing)

    return run_connected(load_worker_quietly(app), job)


def _require_choice(ids: Sequence[str], everything: bool) -> None:
    if bool(ids) == everything:
        raise click.UsageError("give either the ids of parked messages or --all")


def _require_found(missing: Sequence[str]) -> None:
    if missing:
        raise NexusError(f"not in the failed store: {', '.join(map(repr, missing))}")
