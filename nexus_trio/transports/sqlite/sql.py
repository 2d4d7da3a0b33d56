"""Passing values to SQLite and back.

Python gives up the GIL at each step of a statement and must then win it back, so a batch goes
into one statement, as a JSON array, wherever it can. An error rolls the whole transaction back,
so statements say OR FAIL, which spares SQLite a copy of each page to undo only that statement.
"""

from typing import Any

import msgspec

IN_IDS = "id IN (SELECT value FROM json_each(?))"

_decode_headers = msgspec.json.Decoder(dict[str, Any]).decode


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def read_headers(raw: bytes) -> dict[str, Any]:
    try:
        return _decode_headers(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        # Written by hand. An unknown type gets it parked, where an error would stop the queue.
        return {"type": "(unreadable headers)"}


def among(ids: list[Any]) -> tuple[str, tuple[Any, ...]]:
    """A condition for these ids. Most batches are one run, which needs no look-up for each."""
    if ids and ids == list(range(ids[0], ids[0] + len(ids))):
        return "id BETWEEN ? AND ?", (ids[0], ids[-1])
    return IN_IDS, (to_json(ids),)


def types_in(source: str, selected: str = "name") -> str:
    """A query for the `name` of each type, with one look-up in the index for each.

    `source` is a table with its WHERE clause.
    """
    return f"""WITH RECURSIVE types (name) AS (
        SELECT min(type) FROM {source}
        UNION ALL
        SELECT (SELECT min(type) FROM {source} AND type > name) FROM types WHERE name NOT NULL
    ) SELECT {selected} FROM types WHERE name NOT NULL"""
