"""What `stats` finds out about an endpoint, and its forms as JSON and as a table."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import attrs

from ..._util.errors import NexusError, printable
from ..._util.logs import duration
from ...messenger.errors import TransportError
from ...messenger.pauses import Paused
from ...messenger.scans import PartialResultError
from ...messenger.transport import CountsByType, Transport, TransportStatistics
from ...worker.schedules import ScheduleStatus, status_of
from ...worker.worker import Worker
from ..terminal.output import columns
from .partial import as_far_as_it_gets, extent, in_words

_COUNTS = ("READY", "DELAYED", "IN FLIGHT", "PARKED")


@attrs.frozen
class Survey:
    counts: TransportStatistics
    #: This and `types_cut` are there if the time for reading ran out.
    counts_cut: PartialResultError | None
    by_type: CountsByType | None
    types_cut: PartialResultError | None
    oldest_age: float | TransportError | None
    paused: Paused
    schedules: Sequence[ScheduleStatus]

    def not_read(self) -> TransportStatistics:
        """The messages that `by_type` leaves out."""
        pairs = zip(
            attrs.astuple(self.counts), attrs.astuple(_sum(self.by_type or {})), strict=True
        )
        return TransportStatistics(*(max(total - read, 0) for total, read in pairs))


#: By endpoint. One that cannot be read has its error.
Surveys = Mapping[str, Survey | NexusError]


async def survey(
    worker: Worker, name: str, transport: Transport, *, by_type: bool, scan_seconds: float | None
) -> Survey:
    types, types_cut = None, None
    if by_type:
        types, types_cut = await as_far_as_it_gets(
            transport.statistics_by_type(scan_seconds=scan_seconds)
        )
    if types is not None and types_cut is None:
        counts, counts_cut = _sum(types), None
    else:
        left = 0 if by_type else scan_seconds
        counts, counts_cut = await as_far_as_it_gets(transport.statistics_within(left))
    age, paused = await _oldest_age(transport), await transport.paused()
    schedules = [await status_of(s, transport) for s in worker.schedules if s.endpoint == name]
    return Survey(counts, counts_cut, types, types_cut, age, paused, schedules)


def _sum(by_type: CountsByType) -> TransportStatistics:
    rows = [(0, 0, 0, 0), *map(attrs.astuple, by_type.values())]
    return TransportStatistics(*map(sum, zip(*rows, strict=True)))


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
    if found.counts_cut:
        fields["partial"] = extent(found.counts_cut)
    if found.by_type is not None:
        fields["by_type"] = [{"type": n, **attrs.asdict(c)} for n, c in _busiest(found.by_type)]
    if found.types_cut:
        fields["by_type_partial"] = extent(found.types_cut)
    return fields


def as_table(surveys: Surveys) -> list[str]:
    rows: list[Sequence[object]] = [("ENDPOINT", *_COUNTS, "OLDEST", "PAUSED")]
    notes: list[str] = []
    for name, found in surveys.items():
        if isinstance(found, NexusError):
            rows.append((name, *"??????"))
        else:
            rows += _rows(name, found)
            notes += (printable(f"{name}: {note}") for note in _notes(found))
    lines = columns(rows) + notes
    if schedules := [
        (s.name, s.expression, s.tz, _time(s.last) or "never", _time(s.next))
        for s in _schedules(surveys)
    ]:
        lines += ["", *columns([("SCHEDULE", "EXPRESSION", "ZONE", "LAST", "NEXT"), *schedules])]
    return lines


def _rows(name: str, found: Survey) -> Iterator[Sequence[object]]:
    def cells(counts: TransportStatistics) -> Sequence[object]:
        ready, delayed, in_flight, parked = attrs.astuple(counts)
        mark = "<=" if found.counts_cut else ""
        return ready and f"{mark}{ready}", delayed, in_flight, parked and f"{mark}{parked}"

    age = duration(found.oldest_age) if isinstance(found.oldest_age, int | float) else "?"
    yield name, *cells(found.counts), age if found.counts.ready else "-", found.paused or "-"
    for type, counts in _busiest(found.by_type or {}):
        yield f"  {type or '(no type)':.60}", *attrs.astuple(counts)
    if found.types_cut:
        yield "  (not read)", *cells(found.not_read())


def _notes(found: Survey) -> Iterator[str]:
    if isinstance(found.oldest_age, TransportError):
        yield f"the oldest age is unknown: {found.oldest_age}"
    if cut := found.types_cut or found.counts_cut:
        yield in_words(cut)


def _busiest(by_type: CountsByType) -> list[tuple[str | None, TransportStatistics]]:
    return sorted(by_type.items(), key=lambda each: (-each[1].ready, each[0] or ""))


def _schedules(surveys: Surveys) -> Iterator[ScheduleStatus]:
    return (each for one in surveys.values() if isinstance(one, Survey) for each in one.schedules)


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat(timespec="seconds")
