"""Running SQL on each library's kind of connection. None of those libraries is a dependency."""

import inspect
import itertools
import re
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ..._util.errors import ConfigurationError
from ...messenger.tables import Dialect, Steps, Transaction

T = TypeVar("T")

Operation: TypeAlias = Callable[[Transaction], Steps[T]]
_Execute: TypeAlias = Callable[[str, Sequence[Any]], Any]

_DIALECTS: dict[str, Dialect] = {"sqlite": "SQLite", "postgresql": "PostgreSQL"}
# By PEP 249's names for the styles. Each takes the parameter's number.
_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric_dollar": "${}"}


def is_async(connection: object) -> bool:
    """Raises `ConfigurationError` if it is no connection that we know."""
    return inspect.iscoroutinefunction(_driver_of(connection))


def perform(connection: object, operation: Operation[T]) -> T | Coroutine[Any, Any, T]:
    """The result; or if the connection `is_async`, a coroutine that gives it."""
    return _driver_of(connection)(connection, operation)  # type: ignore[no-any-return]


async def perform_any(connection: object, operation: Operation[T]) -> T:
    """On a blocking connection this blocks, as the program's own statements do."""
    result: Any = perform(connection, operation)
    return await result if is_async(connection) else result  # type: ignore[no-any-return]


def _driver_of(connection: Any) -> Callable[..., Any]:
    # Not `type(connection)`: the proxies of tracing libraries give the real class only this way.
    libraries = {cls.__module__.partition(".")[0] for cls in connection.__class__.__mro__}
    for library, sign, driver in _DRIVERS:
        if library in libraries and hasattr(connection, sign):
            return driver
    given = f"{type(connection).__module__}.{type(connection).__name__}".removeprefix("builtins.")
    raise ConfigurationError(
        "connection must be a connection of sqlite3, aiosqlite, psycopg 3, asyncpg or Django, or a "
        f"Connection or Session of SQLAlchemy, and not {given}. "
        "From a pool or an engine, pass the connection that your transaction is on"
    )


# Each library


def _sqlite3(db: Any, operation: Operation[T]) -> T:
    def open_cursor() -> Any:
        cursor = db.cursor()
        cursor.row_factory = None
        return cursor

    return _run(operation(_of_sqlite(db)), "qmark", partial(_on_cursor, open_cursor))


async def _aiosqlite(db: Any, operation: Operation[T]) -> T:
    async def execute(sql: str, values: Sequence[Any]) -> Any:
        async with db.execute(sql, values) as cursor:
            cursor.row_factory = None
            return await cursor.fetchall() if _gives_rows(sql) else []

    return await _run_async(operation(_of_sqlite(db)), "qmark", execute)


def _of_sqlite(db: Any) -> Transaction:
    return Transaction("SQLite", lambda: db.in_transaction, db)


# The program's cursor class may want other placeholders, so these use psycopg's plain one. They
# prepare nothing, since the program may have chosen its class for a PgBouncer that cannot.


def _psycopg(db: Any, operation: Operation[T]) -> T:
    cursor = partial(sys.modules["psycopg"].Cursor, db, row_factory=lambda _: tuple)
    return _run(operation(_of_psycopg(db)), "format", partial(_on_cursor, cursor, prepare=False))


async def _async_psycopg(db: Any, operation: Operation[T]) -> T:
    async def execute(sql: str, values: Sequence[Any]) -> Any:
        async with sys.modules["psycopg"].AsyncCursor(db, row_factory=lambda _: tuple) as cursor:
            await cursor.execute(sql, values or None, prepare=False)
            return await cursor.fetchall() if _gives_rows(sql) else []

    return await _run_async(operation(_of_psycopg(db)), "format", execute)


def _of_psycopg(db: Any) -> Transaction:
    def is_open() -> bool:
        return not db.autocommit or db.info.transaction_status.name == "INTRANS"

    return Transaction("PostgreSQL", is_open, db)


async def _asyncpg(db: Any, operation: Operation[T]) -> T:
    steps = operation(Transaction("PostgreSQL", db.is_in_transaction, db))
    return await _run_async(steps, "numeric_dollar", lambda sql, values: db.fetch(sql, *values))


def _django(db: Any, operation: Operation[T]) -> T:
    db.ensure_connection()
    transaction = Transaction(_dialect(db.vendor), lambda: not db.get_autocommit(), db.connection)
    return _run(operation(transaction), "format", partial(_on_cursor, db.cursor))


def _sqlalchemy(db: Any, operation: Operation[T]) -> T:
    def execute(sql: str, values: Sequence[Any]) -> Any:
        result = db.exec_driver_sql(sql, tuple(values))
        return result.fetchall() if result.returns_rows else []

    if not db.in_transaction():
        db.begin()  # as its first statement would
    raw, adapter = db.connection.driver_connection, db.connection.dbapi_connection
    if _dialect(db.dialect.name) == "SQLite":
        transaction = _of_sqlite(raw)
    else:
        transaction = Transaction("PostgreSQL", lambda: not adapter.autocommit, raw)
    return _run(operation(transaction), db.dialect.paramstyle, execute)


def _session(session: Any, operation: Operation[T]) -> T:
    return _sqlalchemy(session.connection(), operation)


async def _async_sqlalchemy(db: Any, operation: Operation[T]) -> T:
    return await db.run_sync(_sqlalchemy, operation)  # type: ignore[no-any-return]


async def _async_session(session: Any, operation: Operation[T]) -> T:
    return await _async_sqlalchemy(await session.connection(), operation)


#: A library, an attribute that only that kind of its objects has, and the function for them.
_DRIVERS: list[tuple[str, str, Callable[..., Any]]] = [
    ("sqlite3", "commit", _sqlite3),
    ("aiosqlite", "commit", _aiosqlite),
    ("psycopg", "__aenter__", _async_psycopg),
    ("psycopg", "commit", _psycopg),
    ("asyncpg", "is_in_transaction", _asyncpg),
    ("django", "vendor", _django),
    ("sqlalchemy", "sync_connection", _async_sqlalchemy),
    ("sqlalchemy", "exec_driver_sql", _sqlalchemy),
    ("sqlalchemy", "stream_scalars", _async_session),
    ("sqlalchemy", "get_bind", _session),
]


# What they share


def _dialect(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise ConfigurationError(f"the connection must be to PostgreSQL or SQLite, and not {name}")
    return _DIALECTS[name]


def _on_cursor(open_cursor: Callable[[], Any], sql: str, values: Sequence[Any], **how: Any) -> Any:
    cursor = open_cursor()
    try:
        cursor.execute(sql, values, **how) if values else cursor.execute(sql, **how)
        return cursor.fetchall() if _gives_rows(sql) else []
    finally:
        cursor.close()


def _gives_rows(sql: str) -> bool:
    return sql.lstrip().startswith(("SELECT", "WITH", "PRAGMA"))


def _run(steps: Steps[T], style: str, execute: _Execute) -> T:
    try:
        sql, values = next(steps)
        while True:
            try:
                rows = execute(_in_style(sql, style), values)
            except BaseException as error:
                sql, values = steps.throw(error)
            else:
                sql, values = steps.send(list(map(tuple, rows)))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def _run_async(
    steps: Steps[T], style: str, execute: Callable[[str, Sequence[Any]], Awaitable[Any]]
) -> T:
    try:
        sql, values = next(steps)
        while True:
            try:
                rows = await execute(_in_style(sql, style), values)
            except BaseException as error:
                sql, values = steps.throw(error)
            else:
                sql, values = steps.send(list(map(tuple, rows)))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def _in_style(sql: str, style: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: _PLACEHOLDERS[style].format(next(numbers)), sql)
