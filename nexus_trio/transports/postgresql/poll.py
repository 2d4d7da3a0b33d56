"""A statement that goes straight through libpq, for the polls of an idle worker.

With a task, a cursor and its adapters, ten polls a second would take most of 1% of a core.
"""

import asyncio
from collections.abc import Sequence
from typing import Self, TypeAlias

import psycopg
from psycopg.pq import Escaping
from psycopg.pq.abc import PGconn

#: Its values are the server's text.
Row: TypeAlias = list[str | None]

_PATIENCE_SECONDS = 1
# A statement of this size fits into the buffer of an idle socket, so sending it never waits.
_MOST_BYTES = 8192
# One message is one transaction, which the server rolls back by itself at an error.
_START = "SET LOCAL transaction_isolation = 'read committed'; SET LOCAL lock_timeout = '500ms'; "


class Poll:
    """The connection can do nothing else until it has ended, even if nobody waits for its row."""

    def __init__(self, connection: PGconn) -> None:
        self._connection = connection
        self._row: Row | None = None
        self._has_waited = asyncio.Event()
        self._ended = asyncio.Event()

    @classmethod
    def send(cls, connection: PGconn, query: str, values: Sequence[str | None]) -> Self | None:
        """`None` if it cannot be sent this way."""
        try:
            literal = Escaping(connection).escape_literal
            texts = ("NULL" if each is None else literal(each.encode()).decode() for each in values)
            statement = (_START + query % tuple(texts)).encode()
            if len(statement) > _MOST_BYTES:
                return None
            connection.send_query(statement)
        except psycopg.Error:
            return None
        return cls(connection)

    def read(self) -> bool:
        """Take in what has arrived. Returns whether that was the end."""
        while not self._connection.is_busy():
            if (result := self._connection.get_result()) is None:
                self.end()
                return True
            if result.ntuples:
                values = (result.get_value(0, column) for column in range(result.nfields))
                self._row = [None if each is None else each.decode() for each in values]
        return False

    def end(self) -> None:
        self._has_waited.set()
        self._ended.set()

    async def wait_for_row(self) -> Row | None:
        """`None` if the statement has failed, or the server is slow."""
        await set_within(_PATIENCE_SECONDS, self._has_waited)
        return self._row

    async def wait_ended(self) -> None:
        await self._ended.wait()


async def set_within(seconds: float, event: asyncio.Event) -> None:
    """Wait for the event, and set it when the time is up. That costs less than a cancellation."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
