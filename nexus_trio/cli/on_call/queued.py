"""`nexus-trio peek` and `nexus-trio purge`."""

import json
import time
from itertools import chain
from typing import get_args

import click

from ..._util.errors import ConfigurationError, printable
from ..._util.logs import duration
from ...messenger.queued import QueuedMessage, QueueState
from ...messenger.scans import PartialResultError
from ...messenger.transport import Transport
from ...worker.endpoint import choose_endpoint
from ..app import load_worker_quietly
from ..endpoints import handled_endpoints, require_no_errors, visit
from ..options import COUNT, app_argument, endpoint_option, format_option, full_option, type_option
from ..terminal.fields import lossless, utc_time
from ..terminal.output import columns, confirm_removal, count_of, emit, output_width
from .partial import as_far_as_it_gets, extent, in_words

_LONGEST_CELL = 40
_LONGEST_BODY = 200


@click.command()
@app_argument
@click.option("--state", type=click.Choice(get_args(QueueState)), help="Only those in this state.")
@type_option
@click.option("--limit", type=COUNT, default=20, show_default=True, help="For each endpoint.")
@endpoint_option
@full_option
@format_option
def peek(
    app: str,
    state: QueueState | None,
    type: str | None,
    limit: int,
    name: str | None,
    scan_seconds: float | None,
    format: str,
) -> None:
    """List queued messages, and change nothing."""
    worker, found = load_worker_quietly(app), list[tuple[str, QueuedMessage]]()
    names = list(worker.endpoints) if name is None else [choose_endpoint(worker.endpoints, name)]
    cuts: dict[str, PartialResultError] = {}

    async def look(name: str, transport: Transport) -> None:
        messages, cut = await as_far_as_it_gets(
            transport.peek(state=state, type=type, limit=limit, scan_seconds=scan_seconds)
        )
        found.extend((name, each) for each in messages)
        if cut:
            cuts[name] = cut

    errors, now = visit(worker, names, look), time.time()
    if format == "json":
        objects = [_as_object(*each, now) for each in found]
        objects += ({"transport": name, "partial": extent(cut)} for name, cut in cuts.items())
        emit("[\n" + ",\n".join(map(json.dumps, objects)) + "\n]" if objects else "[]")
    elif found:
        headings = ("ENDPOINT", "ID", "TYPE", "STATE", "AGE", "ATTEMPTS", "KEY", "BODY")
        rows = [headings, *(_as_row(*each, now) for each in found)]
        emit("\n".join(_table([row[len(names) == 1 :] for row in rows], output_width())))
    elif cuts:
        emit("No message that was read matches")
    elif not errors:
        emit("No queued message matches" if state or type else "No messages are queued")
    for each, cut in cuts.items() if format == "table" else ():
        emit(printable(f"{each}: {in_words(cut)}"))
    require_no_errors(errors)


@click.command()
@app_argument
@type_option
@endpoint_option
@click.option("--force", is_flag=True, help="Do not ask first.")
def purge(app: str, type: str | None, name: str | None, force: bool) -> None:
    """Delete the ready and the delayed messages for good, after asking."""
    worker, counts = load_worker_quietly(app), dict[str, int]()
    if not (names := handled_endpoints(worker, name)):
        raise ConfigurationError(
            "each endpoint is an outbox or is only sent to, so its messages are for others; "
            f"to purge one anyway, name it with --endpoint: {', '.join(worker.endpoints)}"
        )

    async def count(name: str, transport: Transport) -> None:
        found = await transport.statistics() if type is None else None
        found = found or (await transport.statistics_by_type()).get(type)
        counts[name] = found.ready + found.delayed if found else 0
        if counts[name]:
            await transport.check_purge()

    async def delete(name: str, transport: Transport) -> None:
        counts[name] = await transport.purge(type)

    if not force:
        require_no_errors(visit(worker, names, count))
        # What is sent to a queue that was empty was not part of the question.
        if names := [each for each in names if counts[each]]:
            confirm_removal(f"about {_amount(counts)}")
    counts.clear()
    errors = visit(worker, names, delete)
    if counts or not errors:
        emit(f"Removed {_amount(counts)}")
    require_no_errors(errors)


def _amount(counts: dict[str, int]) -> str:
    text = count_of(sum(counts.values()), "queued message")
    each = ", ".join(f"{name}: {count}" for name, count in counts.items())
    return printable(f"{text} ({each})" if len(counts) > 1 else text)


def _as_object(name: str, message: QueuedMessage, now: float) -> dict[str, object]:
    return {
        "transport": name,
        "message_id": message.message_id,
        "type": message.type,
        "state": message.state,
        "age": None if message.sent_at is None else round(max(now - message.sent_at, 0), 3),
        "due": utc_time(message.due) if message.due else None,
        "attempts": message.attempts,
        **lossless("key", message.key),
        **lossless("body", message.body),
    }


def _as_row(name: str, message: QueuedMessage, now: float) -> tuple[str, ...]:
    state = (
        message.state if message.due is None else f"due in {duration(max(message.due - now, 0))}"
    )
    age = "?" if message.sent_at is None else duration(max(now - message.sent_at, 0))
    return (
        name, _short(message.message_id), _short(message.type), state, age, str(message.attempts),
        _short(message.key), _short(message.body, _LONGEST_BODY),
    )  # fmt: skip


def _table(rows: list[tuple[str, ...]], width: int | None) -> list[str]:
    """Where a terminal leaves the bodies too little room, each gets a line of its own."""
    lines = columns(rows, width)
    headings, *others = columns([row[:-1] for row in rows], width)
    if width is None or lines == columns(rows) or width - len(headings) >= _LONGEST_CELL:
        return lines
    bodies = columns([("", row[-1]) for row in rows[1:]], width)
    return [headings, *chain.from_iterable(zip(others, bodies, strict=True))]


def _short(value: str | bytes | None, longest: int = _LONGEST_CELL) -> str:
    if value is None:
        return "-"
    start = value[: 4 * longest + 1]
    text = start.decode(errors="backslashreplace") if isinstance(start, bytes) else start
    return text if len(text) <= longest else text[: longest - 1] + "…"
