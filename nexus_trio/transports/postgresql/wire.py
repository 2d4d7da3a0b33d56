"""Values on their way to the functions in `sql/`, and back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

import msgspec

from ...messenger.envelope import Delivery

_decode_headers = msgspec.json.Decoder(dict[str, Any]).decode


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def to_array(numbers: Sequence[Any]) -> str:
    """An array of integers. The driver would take several times as long."""
    return f"{{{to_json(numbers)[1:-1]}}}"


def to_text_array(texts: Iterable[str]) -> str:
    escaped = (text.replace("\\", "\\\\").replace('"', '\\"') for text in texts)
    return "{" + ",".join(f'"{text}"' for text in escaped) + "}"


def runs(ids: Sequence[Any], leases: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last position of each run of consecutive ids that have one lease."""
    starts = [
        n for n in range(1, len(ids)) if ids[n] != ids[n - 1] + 1 or leases[n] != leases[n - 1]
    ]
    return [(start, end - 1) for start, end in pairwise([0, *starts, len(ids)]) if ids]


def read_headers(text: str) -> dict[str, Any]:
    try:
        return _decode_headers(text)
    except (msgspec.DecodeError, RecursionError):
        # Written by hand. An unknown type gets it parked, where an error would stop the queue.
        return {"type": "(unreadable headers)"}


def read_deliveries(rows: Sequence[Any], lease: int) -> list[Delivery]:
    """The rows of `nexus_read`."""
    headers = {text: read_headers(text) for text in {row[2] for row in rows}}  # most repeat them
    return [
        Delivery(
            id, body, headers[text], key, attempts, suspect, lease, False,
            message_id, sent_at, size, crashes, delay,
        )
        for id, body, text, key, attempts, suspect, message_id, sent_at, size, crashes, delay, _
        in _in_key_order(sorted(rows, key=itemgetter(0)))
    ]  # fmt: skip


def _in_key_order(rows: Sequence[Any]) -> Iterable[Any]:
    """They are in the order of their ids, but one that was delayed has a later turn."""
    lanes: defaultdict[bytes, list[Any]] = defaultdict(list)
    for row in sorted((row for row in rows if row[3] is not None), key=lambda row: -row[-1]):
        lanes[row[3]].append(row)
    return [row if row[3] is None else lanes[row[3]].pop() for row in rows] if lanes else rows
