"""One connection, made when it is needed and dropped at any error."""

import asyncio
import os
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import psycopg

from ..._util.errors import ConfigurationError
from ...messenger.errors import TransportError
from .poll import Poll, Row
from .settings import Settings

T = TypeVar("T")
Connection: TypeAlias = psycopg.AsyncConnection[Any]
Cursor: TypeAlias = psycopg.AsyncCursor[Any]

#: How long the server has to answer. Each silence doubles that, in case it was only slow.
ANSWER_SECONDS = 10.0
_MOST_DOUBLINGS = 3
# A silence counts for this long, since small calls get through between tries of a large one.
_WARY_SECONDS = 60
#: A wait for a lock ends before that. The server would not notice that we had hung up, and each
#: new try would take up one more of its connections.
LOCK_SECONDS = 8.0
# A call gets a second more for so many bytes.
_SLOWEST_TRANSFER = 2**18
# libpq checks values only as it connects, and has no code for such an error.
_WRONG_VALUE = re.compile(r"(invalid \S+ value|bad value for).*")


class Link:
    """It keeps nothing on the server between calls, so a pooler may stand in between.

    Calls take turns. One that has begun runs on when its caller is cancelled: that keeps the
    connection, and the next call cannot overtake it.
    """

    def __init__(
        self,
        settings: Settings,
        greet: Callable[[Connection], Awaitable[None]],
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_news` is told of each notification, and when some may have been missed."""
        self._settings = settings
        self._greet = greet
        self._on_news = on_news
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._running: asyncio.Task[Any] | None = None
        self._watched: int | None = None
        self._silences, self._silent_at = 0, 0.0
        self._poll: Poll | None = None

    async def rows(self, query: str, values: Sequence[Any], *, size: int = 0) -> list[Any]:
        """Of one statement, which moves about `size` bytes."""

        async def work(connection: Connection) -> list[Any]:
            return await (await connection.execute(query, values, binary=True)).fetchall()

        return await self.run(work, more_seconds=size / _SLOWEST_TRANSFER)

    async def call(self, query: str, values: Sequence[Any], *, then: str = "") -> Any:
        """The row of one statement, which sees all that is committed, whatever the defaults are.

        The whole transaction goes in one message, so the server never waits for us inside it.
        """
        return await (await self._transact(query, values, then)).fetchone()

    async def call_for_rows(self, query: str, values: Sequence[Any], *, size: int = 0) -> list[Any]:
        """To read messages. At a default of SERIALIZABLE, `rows` could make their senders fail."""
        return await (await self._transact(query, values, "", size)).fetchall()

    async def call_and_read(
        self, query: str, values: Sequence[Any], read: str, size: int
    ) -> tuple[Any, Cursor]:
        """A `call`, and in the same message a query of `size` bytes that follows its commit.

        The text of `read` must not vary, or each would get an entry in `pg_stat_statements`.
        """
        # This kind of request gives text, unless the rows come from such a cursor.
        then = f"""SET LOCAL transaction_isolation = 'read committed'; {_limit_lock_waits()};
            DECLARE nexus_rows BINARY CURSOR FOR {read}; FETCH ALL FROM nexus_rows"""
        row = await (cursor := await self._transact(query, values, then, size)).fetchone()
        while cursor.nextset():
            pass
        return row, cursor

    async def _transact(
        self, query: str, values: Sequence[Any], then: str, size: int = 0
    ) -> Cursor:
        """The cursor is at the result of `query`."""

        async def work(connection: Connection) -> Cursor:
            cursor = psycopg.AsyncClientCursor(connection)
            await cursor.execute(
                f"""BEGIN ISOLATION LEVEL READ COMMITTED;
                {_limit_lock_waits()}; {query}; COMMIT; {then}""",
                values,
            )
            cursor.nextset()
            cursor.nextset()
            return cursor

        size += sum(len(value) for value in values if isinstance(value, str))
        return await self.run(work, more_seconds=size / _SLOWEST_TRANSFER)

    async def poll(self, query: str, values: Sequence[str | None]) -> Row | None:
        """A cheap `call`. If it gives `None`, make the real one, which says what is wrong."""
        if self._connection is None or self._turn.locked() or self._poll is not None:
            return None
        self._poll = Poll.send(self._connection.pgconn, query, values)
        return None if self._poll is None else await self._poll.wait_for_row()

    async def run(self, work: Callable[[Connection], Awaitable[T]], more_seconds: float = 0) -> T:
        await self._turn.acquire()
        self._running = task = asyncio.create_task(self._attempt(work, more_seconds))
        task.add_done_callback(self._end_turn)
        return await asyncio.shield(task)

    async def close(self) -> None:
        if self._running is not None:
            if self._connection is None:
                self._running.cancel()
            self._hang_up()
            await asyncio.wait([self._running])
        self._drop()

    async def _attempt(self, work: Callable[[Connection], Awaitable[T]], more_seconds: float) -> T:
        seconds, alarm = ANSWER_SECONDS * 2**self._silences + more_seconds, None
        loop = asyncio.get_running_loop()
        try:
            is_new = self._connection is None
            self._connection = connection = self._connection or await self._connect()
            alarm = loop.call_later(seconds, self._hang_up)
            if is_new:
                await self._greet(connection)
            if self._poll is not None:
                await self._poll.wait_ended()
                if self._connection is None:
                    raise psycopg.OperationalError("the connection is lost")
            self._stop_watching()
            result = await work(connection)
        except BaseException as error:
            self._drop()
            if not isinstance(error, psycopg.Error):
                raise
            cause = error.diag.message_primary or " ".join(str(error).split())
            if isinstance(error, psycopg.errors.LockNotAvailable):
                cause = "another transaction keeps the queue locked: see pg_stat_activity"
            elif alarm is not None and loop.time() >= alarm.when():
                self._silences = min(self._silences + 1, _MOST_DOUBLINGS)
                self._silent_at = loop.time()
                cause = f"no answer for {seconds:.0f} s"
            raise TransportError(f"{self._settings.server}: {cause}") from None
        finally:
            if alarm is not None:
                alarm.cancel()
        if loop.time() > self._silent_at + _WARY_SECONDS:
            self._silences = 0
        self._watched = connection.fileno()
        loop.add_reader(self._watched, self._read_between_calls, connection)
        return result

    async def _connect(self) -> Connection:
        libpq: dict[str, Any] = dict(self._settings.libpq)
        try:
            connection = await psycopg.AsyncConnection.connect(
                autocommit=True, prepare_threshold=None, **libpq
            )
        except psycopg.Error as error:
            if wrong := _WRONG_VALUE.search(str(error)):
                raise ConfigurationError(f"a libpq parameter is wrong: {wrong[0]}") from None
            raise
        connection.add_notify_handler(lambda _: self._on_news())
        return connection

    def _end_turn(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # its caller may be gone
        self._running = None
        self._turn.release()

    def _read_between_calls(self, connection: Connection) -> None:
        """Between calls, the server speaks only to answer a poll, to notify or to say goodbye."""
        try:
            connection.pgconn.consume_input()
            if self._poll is not None and self._poll.read():
                self._poll = None
            while connection.pgconn.notifies():
                self._on_news()
        except psycopg.Error:
            self._drop()
            self._on_news()

    def _stop_watching(self) -> None:
        if self._watched is not None:
            asyncio.get_running_loop().remove_reader(self._watched)
            self._watched = None

    def _hang_up(self) -> None:
        """This fails the call at once. Cancelling it would ask the server, and wait for that."""
        if self._connection is not None:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(self._connection.fileno())) as same,
            ):
                same.shutdown(socket.SHUT_RDWR)

    def _drop(self) -> None:
        self._stop_watching()
        if self._poll is not None:
            self._poll.end()
            self._poll = None
        if self._connection is not None:
            self._connection.pgconn.finish()
            self._connection = None


def _limit_lock_waits() -> str:
    return f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'"
