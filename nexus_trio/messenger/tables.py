"""A queue that is a table, so that a program can add to it in its own transaction."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from .sends import Send
from .state import Swap

T = TypeVar("T")

Dialect: TypeAlias = Literal["SQLite", "PostgreSQL"]

#: SQL work that does no I/O, so that it serves every driver. It yields each statement, with `?`
#: for its parameters, and is sent the rows or thrown the driver's error.
Steps: TypeAlias = Generator[tuple[str, Sequence[Any]], list[tuple[Any, ...]], T]


class Transaction(NamedTuple):
    """What is known of the program's connection."""

    dialect: Dialect
    #: False if each statement commits by itself. Ask after a write, which may be what begins it.
    is_open: Callable[[], bool]
    #: The driver's own connection.
    raw: Any


class QueueTable(Protocol):
    attributes: Mapping[str, str]
    max_message_size: int
    #: On SQLite, where a transaction that writes locks the queue too.
    file: str | None

    def insert(self, transaction: Transaction, send: Send, swap: Swap | None) -> Steps[bool]:
        """False if there is a `swap`, and it could not be made.

        Raises `WrongDatabaseError` unless the connection is to the database that has the queue.
        """


def sqlstate_of(error: BaseException | None) -> str | None:
    """PostgreSQL's code for an error, also if Django or SQLAlchemy has wrapped it."""
    while error is not None:
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(code)
        error = error.__cause__
    return None


def file_of_connection() -> Steps[str]:
    """On SQLite. It is empty for a database in memory."""
    databases = yield "PRAGMA database_list", ()
    return os.fsdecode(databases[0][2])


def is_same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False


def creating_if_missing(creation: str, write: str, values: Sequence[Any]) -> Steps[None]:
    """On SQLite. It does not look first: after a read, SQLite would not wait for another writer."""
    try:
        yield write, values
    except Exception as error:
        if "no such table" not in str(error):
            raise
        yield creation, ()
        yield write, values
