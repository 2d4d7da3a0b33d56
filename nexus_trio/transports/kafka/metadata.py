"""The stored forms of a ledger: the two versions of a commit's metadata.

Kafka keeps one offset for each partition, and messages finish out of order. So the offset is the
lowest unfinished one, and the metadata says the rest. It is a prefix, and then a zlib stream in
base 85.
"""

import base64
import itertools
import math
import operator
import time
import zlib
from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from ..._util.errors import ConfigurationError
from . import columns
from .ledger import History, Ledger, Origin

_PREFIX_1, _PREFIX_2 = "nexus-trio/1:", "nexus-trio/2:"
#: Waits are stored in tenths of a second.
TICKS_PER_SECOND = 10

#: A `History` as it is stored: attempts, crashes, suspect, and the ticks that it must still wait.
Entry: TypeAlias = tuple[int, int, bool, int]


class _Version1(msgspec.Struct, array_like=True):
    """The stream is this, in JSON."""

    offset: int
    #: From `offset` on, the lengths of runs of offsets: unfinished, finished, unfinished, ...
    runs: list[int]
    #: Failed attempts, one count for each unfinished offset; or empty if there are none.
    attempts: list[int]
    #: Unfinished offsets below this may have been running when their worker died.
    suspect_below: int
    #: A reader ignores the fields past those that it knows.
    origin: Origin = None


class _Version2(msgspec.Struct, array_like=True):
    """The stream is this as the head of three `columns`.

    They are the lengths of the unfinished runs, those of the finished runs between them (both less
    1), and for each unfinished offset the place of its entry among those of `groups`.
    """

    offset: int
    #: The length of the last finished run, which ends at the frontier.
    last_run: int
    #: Waits count from this, in ticks since the epoch.
    saved_at: int
    #: Attempts, crashes and suspect (0 or 1), then each of their waits as a step from the last.
    groups: list[list[int]]
    #: Where the ledger's tail ends, and its entry.
    tail: tuple[int, Entry] | None
    origin: Origin = None


def runs_of(offsets: Sequence[int], frontier: int) -> list[int]:
    """From the first offset on, the lengths of runs: unfinished, finished, unfinished, ..."""
    if not offsets:
        return []
    edges = [offsets[0]]
    if offsets[-1] - offsets[0] >= len(offsets):  # it has gaps, which is rare
        for before, after in itertools.pairwise(offsets):
            if after != before + 1:
                edges += (before + 1, after)
    edges += (offsets[-1] + 1, frontier)
    return list(map(operator.sub, edges[1:], edges))


def version_1(
    offset: int, runs: list[int], attempts: list[int], suspect_below: int, origin: Origin
) -> str:
    saved = _Version1(offset, runs, attempts, suspect_below, origin)
    return _PREFIX_1 + base64.b85encode(zlib.compress(msgspec.json.encode(saved), 4)).decode()


def version_2(
    offset: int,
    runs: list[int],
    table: Sequence[Entry],
    places: Sequence[int],
    tail: tuple[int, Entry] | None,
    origin: Origin,
) -> str:
    """`places` has an index into `table` for each unfinished offset. The waits start now."""
    groups: list[list[int]] = []
    last = 0
    for attempts, crashes, suspect, wait in table:
        if not groups or groups[-1][:3] != [attempts, crashes, suspect]:
            groups.append([attempts, crashes, int(suspect)])
            last = 0
        groups[-1].append(wait - last)
        last = wait
    now = math.ceil(time.time() * TICKS_PER_SECOND)
    head = _Version2(offset, runs[-1] if runs else 0, now, groups, tail, origin)
    lengths = [length - 1 for length in runs[:-1]]
    stream = columns.compress(head, [lengths[::2], lengths[1::2], places])
    return _PREFIX_2 + base64.b85encode(stream).decode()


def restore(offset: int, metadata: str | None) -> Ledger:
    """Metadata that is another program's, or was written for another offset, says nothing."""
    if not metadata or not metadata.startswith("nexus-trio/"):
        return Ledger(offset)
    prefix, text = metadata[: len(_PREFIX_1)], metadata[len(_PREFIX_1) :]
    if (read := {_PREFIX_1: _read_1, _PREFIX_2: _read_2}.get(prefix)) is None:
        raise ConfigurationError(
            "the group's offsets were committed by a newer nexus-trio; upgrade this one"
        )
    try:
        ledger = read(base64.b85decode(text))
    except (ValueError, zlib.error, msgspec.DecodeError):
        return Ledger(offset)
    return ledger if ledger.offset == offset else Ledger(offset)


def _read_1(stream: bytes) -> Ledger:
    saved = msgspec.json.decode(zlib.decompress(stream), type=_Version1)
    ledger = _from_runs(saved.offset, saved.runs, saved.origin)
    counts = itertools.chain(saved.attempts, itertools.repeat(0))
    for offset, attempts in zip(ledger.pending, counts, strict=False):
        ledger.record(offset, History(attempts, suspect=offset < saved.suspect_below))
    ledger.tail_end, ledger.tail = saved.suspect_below, History(suspect=True)
    return ledger


def _read_2(stream: bytes) -> Ledger:
    head, (unfinished, finished, places) = columns.decompress(stream)
    saved = msgspec.convert(head, _Version2)
    pairs = zip(unfinished, [*finished, saved.last_run - 1], strict=False)
    runs = [length + 1 for pair in pairs for length in pair]
    ledger = _from_runs(saved.offset, runs, saved.origin)
    # A clock that is behind the writer's must not make a wait longer than it was then.
    elapsed = max(time.time() - saved.saved_at / TICKS_PER_SECOND, 0)
    saved_at = time.monotonic() - elapsed

    def history(attempts: int, crashes: int, suspect: int, wait: int) -> History:
        due = saved_at + wait / TICKS_PER_SECOND
        return History(attempts, crashes, bool(suspect), max(due, 0) if wait else 0)

    table = [
        history(attempts, crashes, suspect, wait)
        for attempts, crashes, suspect, *steps in saved.groups
        for wait in itertools.accumulate(steps)
    ]
    for offset, place in zip(ledger.pending, places, strict=True):
        ledger.record(offset, table[place])
    if saved.tail is not None:
        ledger.tail_end, ledger.tail = saved.tail[0], history(*saved.tail[1])
    return ledger


def _from_runs(offset: int, runs: list[int], origin: Origin) -> Ledger:
    edges = list(itertools.accumulate(runs, initial=offset))
    ledger = Ledger(edges[-1], origin)
    for begin, end in zip(edges[::2], edges[1::2], strict=False):
        ledger.pending.update(dict.fromkeys(range(begin, end)))
    return ledger
