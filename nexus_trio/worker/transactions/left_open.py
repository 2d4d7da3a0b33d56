"""Rolling back a transaction that a call fails after `ctx.once`, and leaves open.

A later commit on that connection would save the record with half of the work, and the message
would count as handled. But by the time a call has failed, a pool may have given its connection to
another user. So `once` tags its transaction, and only one that has the tag is rolled back.
"""

import asyncio
import inspect
import itertools
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import trio

from ..._util.logs import Logger
from ...messenger.tables import Transaction
from .records import POSTGRESQL_TAG

logger = Logger("nexus_trio.worker")

_numbers = itertools.count()
#: The last to call `once` on each of the drivers' connections, by `id`.
_latest: "WeakValueDictionary[int, Tagged]" = WeakValueDictionary()
# libpq must not be asked for a setting while another thread's `once` changes it.
_lock = threading.Lock()


class Tagged:
    """The transaction of one `ctx.once`. Make it in the task or thread that has called that."""

    def __init__(self, connection: Any, handler: str, earlier: Collection["Tagged"]) -> None:
        self._connection = connection
        self._handler = handler
        #: Those of the same call.
        self._earlier = earlier
        self._user = current_task_or_thread()
        self._name = f"nexus_once_{next(_numbers)}"
        self._transaction: Transaction | None = None

    def claim(self, transaction: Transaction) -> str | None:
        """The name of the tag that `once` must leave in it, if it needs one."""
        if transaction.in_block:
            return None
        with _lock:
            before = _latest.get(id(transaction.raw))
            _latest[id(transaction.raw)] = self
            is_ours = before is not None and before in self._earlier and before._transaction
            if transaction.dialect == "PostgreSQL" and _has_tag(transaction.raw) and not is_ours:
                return None  # the role has that setting, or the transaction is older than this call
        self._transaction = transaction
        return self._name

    def may_be_left_by(self, user: object) -> bool:
        """Any other task or thread may still be at work in it. This sends nothing to the server."""
        if user != self._user or (transaction := self._transaction) is None:
            return False
        with _lock, suppress(Exception):  # it is closed
            if _latest.get(id(db := transaction.raw)) is self:
                return bool(db.in_transaction) if transaction.dialect == "SQLite" else _has_tag(db)
        return False

    async def roll_back(self) -> None:
        with suppress(Exception):
            for result in self._rolling_back():
                if inspect.isawaitable(result):
                    await result

    def roll_back_blocking(self) -> None:
        with suppress(Exception):
            list(self._rolling_back())

    def _rolling_back(self) -> Iterator[object]:
        """It raises if the transaction is another's, or the connection is broken."""
        if self._transaction is not None and self._transaction.dialect == "SQLite":
            yield self._transaction.raw.execute(f"ROLLBACK TO {self._name}")
        yield self._connection.rollback()  # a session also drops what it has not written yet
        logger.warning(
            "%s: a call failed after ctx.once and left its transaction open, so that was rolled "
            "back. Put the transaction in a `with` block, which does so at once",
            self._handler,
        )


def current_task_or_thread() -> object:
    if trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_task()
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.get_ident()


def _has_tag(db: Any) -> bool:
    if hasattr(db, "get_settings"):  # asyncpg
        return getattr(db.get_settings(), POSTGRESQL_TAG, None) == "on"
    with suppress(AttributeError):  # a driver under SQLAlchemy that does not tell
        return bool(db.info.parameter_status(POSTGRESQL_TAG) == "on")
    return False
