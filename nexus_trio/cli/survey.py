"""What `stats` finds out about an endpoint, and its forms as JSON and as a table."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import attrs

from .._util.errors import NexusError, printable
from .._util.logs import duration
from ..messenger.errors import TransportError
from ..messenger.pauses import Paused
from ..messenger.transport import Transport, TransportStatistics
from ..worker.schedules import ScheduleStatus, status_of
from ..worker.worker import Worker
from .output import columns

_COUNTS = ("READY", "DELAYED", "IN FLIGHT", "PARKED")


@attrs.frozen
class Survey:
    counts: TransportStatistics
    oldest_age: float | TransportError | None
    paused: Paused
    by_type: Mapping[str | None, TransportStatistics] | None
    schedules: Sequence[ScheduleStatus]


#: By endpoint. One that cannot be read has its error.
Surveys = Mapping[str, Survey | NexusError]


async def survey(worker: Worker, name: str, transport: Transport, *, by_type: bool) -> Survey:
    return Survey(
        await transport.statistics(),
        await _oldest_age(transport),
        await transport.paused(),
        await transport.statistics_by_type() if by_type else None,
        [await status_of(each, transport) for each in worker.schedules if each.endpoint == name],
    )


async def _oldest_age(transport: Transport) -> float | TransportError | None:
    """Unlike a count it may have to read a message, and a bad one must not hide the counts."""
    try:
        return await transport.oldest_age()
    except TransportError as error:
        return error


def as_json(surveys: Surveys) -> dict[str, object]:
    transports = {name: _as_object(each) for name, each in surveys.items()}
    schedules = [
        attrs.asdict(each) | {"last": _time(each.last), "next": _time(each.next)}
        for each in _schedules(surveys)
    ]
    return {"transports": transports, "schedules": schedules}


def _as_object(found: Survey | NexusError) -> dict[str, object]:
    if isinstance(found, NexusError):
        return {"error": str(found)}
    age, paused = found.oldest_age, found.paused
    fields = attrs.asdict(found.counts) | {
        "oldest_age": round(age, 3) if isinstance(age, int | float) else None,
        "paused": paused.everything,
        "paused_types": sorted(paused.types),
    }
    if isinstance(age, TransportError):
        fields["oldest_age_error"] = str(age)
    if found.by_type is not None:
        fields["by_type"] = [{"type": n, **attrs.asdict(c)} for n, c in _busiest(found.by_type)]
    return fields


def as_table(surveys: Surveys) -> list[str]:
    rows: list[Sequence[object]] = [("ENDPOINT", *_COUNTS, "OLDEST", "PAUSED")]
    for name, found in surveys.items():
        if isinstance(found, NexusError):
            rows.append((name, *"??????"))
            continue
        age = duration(found.oldest_age) if isinstance(found.oldest_age, int | float) else "?"
        oldest = age if found.counts.ready else "-"
        rows.append((name, *attrs.astuple(found.counts), oldest, found.paused or "-"))
        for type, counts in _busiest(found.by_type or {}):
            rows.append((f"  {type or '(no type)':.60}", *attrs.astuple(counts)))
    lines = columns(rows) + [
        printable(f"{name}: the oldest age is unknown: {found.oldest_age}")
        for name, found in surveys.items()
        if isinstance(found, Survey) and isinstance(found.oldest_age, TransportError)
    ]
    if schedules := [
        (s.name, s.expression, s.tz, _time(s.last) or "never", _time(s.next))
        for s in _schedules(surveys)
    ]:
        lines += ["", *columns([("SCHEDULE", "EXPRESSION", "ZONE", "LAST", "NEXT"), *schedules])]
    return lines


def _busiest(
    by_type: Mapping[str | None, TransportStatistics],
) -> list[tuple[str | None, TransportStatistics]]:
    return sorted(by_type.items(), key=lambda each: (-each[1].ready, each[0] or ""))


def _schedules(surveys: Surveys) -> Iterator[ScheduleStatus]:
    return (each for one in surveys.values() if isinstance(one, Survey) for each in one.schedules)


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat(timespec="seconds")
