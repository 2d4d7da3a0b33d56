"""Transactions, and passing values to SQLite and back.

Python gives up the GIL at each step of a statement and must then win it back, so a batch goes
into one statement, as a JSON array, wherever it can. An error rolls the whole transaction back,
so statements say OR FAIL, which spares SQLite a copy of each page to undo only that statement.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from sqlite3 import Connection, OperationalError
from typing import Any

import msgspec

# A thread cannot be cancelled, so it waits for a lock only this long before asking Trio again.
BUSY_SECONDS = 0.1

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


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")  # a reader that turns writer may fail without waiting
        yield


@contextmanager
def senders_transaction(db: Connection) -> Iterator[None]:
    """One that goes ahead of the workers', and that waits for the disk.

    Only a send waits for the disk. An ack that a power cut undoes is merely a repeat.
    """
    db.execute("PRAGMA synchronous = FULL")
    try:
        with db:
            _begin_eagerly(db)
            yield
    finally:
        db.execute("PRAGMA synchronous = NORMAL")


def _begin_eagerly(db: Connection) -> None:
    """SQLite's lock goes to whoever tries first, and its own waiting tries ever more rarely."""
    db.execute("PRAGMA busy_timeout = 1")
    try:
        for _ in range(int(BUSY_SECONDS * 1000)):
            with suppress(OperationalError):
                db.execute("BEGIN IMMEDIATE")
                return
        db.execute("BEGIN IMMEDIATE")
    finally:
        db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")
