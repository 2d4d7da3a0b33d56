"""Each library's connection to a broker's database, in a transaction or in autocommit."""

import sqlite3
import threading
import uuid
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial

import aiosqlite
import asyncpg
import psycopg
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.support.brokers import Postgresql, Sqlite

_django_set_up = threading.Lock()


def options_of(broker):
    return {"options": f"-c search_path={broker.schema}"}


@contextmanager
def with_sqlite3(broker, autocommit=False):
    level = None if autocommit else ""
    with closing(sqlite3.connect(broker.path, timeout=60, isolation_level=level)) as db, db:
        db.row_factory = lambda cursor, row: dict(enumerate(row))
        yield db


@asynccontextmanager
async def with_aiosqlite(broker, autocommit=False):
    level = None if autocommit else ""
    async with aiosqlite.connect(broker.path, timeout=60, isolation_level=level) as db:
        yield db
        await db.commit()


@contextmanager
def with_psycopg(broker, autocommit=False):
    with broker.connect(autocommit=True, row_factory=dict_row) as db:  # noqa: SIM117
        with nullcontext() if autocommit else db.transaction():
            yield db


@asynccontextmanager
async def with_async_psycopg(broker, autocommit=False):
    connect = partial(psycopg.AsyncConnection.connect, broker.server.url, **options_of(broker))
    async with await connect(autocommit=autocommit) as db:
        yield db


@asynccontextmanager
async def with_asyncpg(broker, autocommit=False):
    settings = {"search_path": broker.schema}
    async with (
        asyncpg.create_pool(broker.server.url, min_size=1, server_settings=settings) as pool,
        pool.acquire() as db,
        nullcontext() if autocommit else db.transaction(),
    ):
        yield db


def engine_of(make, broker, driver, autocommit):
    options = {"poolclass": sqlalchemy.NullPool}
    options |= {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    if isinstance(broker, Sqlite):
        return make(f"sqlite+{driver}:///{broker.path}", connect_args={"timeout": 60}, **options)
    settings = {"server_settings": {"search_path": broker.schema}}
    arguments = settings if driver == "asyncpg" else options_of(broker)
    url = broker.server.url.replace("postgresql", f"postgresql+{driver}", 1)
    return make(url, connect_args=arguments, **options)


@contextmanager
def with_sqlalchemy(driver, session, broker, autocommit=False):
    engine = engine_of(sqlalchemy.create_engine, broker, driver, autocommit)
    with Session(engine) if session else engine.connect() as db:
        yield db
        db.commit()


@asynccontextmanager
async def with_async_sqlalchemy(driver, session, broker, autocommit=False):
    engine = engine_of(create_async_engine, broker, driver, autocommit)
    async with AsyncSession(engine) if session else engine.connect() as db:
        yield db
        await db.commit()


@contextmanager
def with_django(broker, autocommit=False):
    import django
    from django.conf import settings
    from django.db import ConnectionHandler, connections, transaction
    from django.utils.connection import ConnectionProxy

    with _django_set_up:
        if not settings.configured:
            settings.configure()
            django.setup()
    if isinstance(broker, Sqlite):
        own = {"ENGINE": "sqlite3", "NAME": broker.path, "OPTIONS": {"timeout": 60}}
    else:
        place = psycopg.conninfo.conninfo_to_dict(broker.server.url)
        own = {"ENGINE": "postgresql", "NAME": place.pop("dbname")}
        own["OPTIONS"] = place | options_of(broker)
    own["ENGINE"] = f"django.db.backends.{own['ENGINE']}"
    db = connections[alias := uuid.uuid4().hex] = ConnectionHandler({"default": own})["default"]
    with closing(db), nullcontext() if autocommit else transaction.atomic(alias):
        yield ConnectionProxy(connections, alias)  # as `django.db.connection` is


BLOCKING = {
    "sqlite3": (Sqlite, with_sqlite3),
    "psycopg": (Postgresql, with_psycopg),
    "sqlalchemy-sqlite": (Sqlite, partial(with_sqlalchemy, "pysqlite", False)),
    "sqlalchemy-session-sqlite": (Sqlite, partial(with_sqlalchemy, "pysqlite", True)),
    "sqlalchemy-psycopg": (Postgresql, partial(with_sqlalchemy, "psycopg", False)),
    "sqlalchemy-session-psycopg": (Postgresql, partial(with_sqlalchemy, "psycopg", True)),
    "django-sqlite": (Sqlite, with_django),
    "django-postgresql": (Postgresql, with_django),
}
ASYNC = {
    "aiosqlite": (Sqlite, with_aiosqlite),
    "async-psycopg": (Postgresql, with_async_psycopg),
    "asyncpg": (Postgresql, with_asyncpg),
    "sqlalchemy-aiosqlite": (Sqlite, partial(with_async_sqlalchemy, "aiosqlite", True)),
    "sqlalchemy-asyncpg": (Postgresql, partial(with_async_sqlalchemy, "asyncpg", False)),
    "sqlalchemy-session-asyncpg": (Postgresql, partial(with_async_sqlalchemy, "asyncpg", True)),
    "sqlalchemy-async-psycopg": (Postgresql, partial(with_async_sqlalchemy, "psycopg", True)),
}
