"""A queue that is a table, so that a program can add to it in its own transaction."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from .envelope import Outgoing

T = TypeVar("T")

Dialect: TypeAlias = Literal["SQLite", "PostgreSQL"]

#: SQL work that does no I/O, so that it serves every driver. It yields each statement, with `?`
#: for its parameters, and is sent the rows or thrown the driver's error.
Steps: TypeAlias = Generator[tuple[str, Sequence[Any]], list[tuple[Any, ...]], T]


class Transaction(NamedTuple):
    """What is known of the program's connection."""

    dialect: Dialect
    #: False if each statement commits by itself.
    is_open: bool
    #: The driver's own connection.
    raw: Any


class Send(NamedTuple):
    messages: list[Any]
    #: The same, encoded.
    batch: list[Outgoing]
    delay: float


class QueueTable(Protocol):
    attributes: Mapping[str, str]
    max_message_size: int

    def insert(self, transaction: Transaction, send: Send) -> Steps[None]:
        """Raises `WrongDatabaseError` unless the connection is to the database that has it."""


def sqlstate_of(error: BaseException | None) -> str | None:
    """PostgreSQL's code for an error, also if Django or SQLAlchemy has wrapped it."""
    while error is not None:
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(code)
        error = error.__cause__
    return None
