"""Rolling back the transaction that a failed call leaves open after `ctx.once`.

A later commit would save the record with half of the work, and the message would count as handled.
This is only for a connection that the lifespan keeps for one call at a time. A pool or a lock may
have passed any other on by then, and to touch it could undo the next user's writes.
"""

import asyncio
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from ..._util.logs import Logger

logger = Logger("nexus_trio.worker")


class KeptConnection:
    """Watches the lifespan's value, for the one slot whose calls can reach it."""

    def __init__(self, connection: Any, handler: str) -> None:
        self._connection = connection
        self._handler = handler
        self._was_open = False
        self._once_caller: object = None

    def note_call(self) -> None:
        # Such a transaction is a test's, or holds the work of messages that were acked.
        around = getattr(self._connection, "bind", None)  # a session may join its connection's
        self._was_open = _in_transaction(self._connection) or _in_transaction(around)
        self._once_caller = None

    def note_once(self, connection: object) -> None:
        if connection is self._connection:
            self._once_caller = current_task_or_thread()

    def is_left_open_by(self, task_or_thread: object) -> bool:
        """Any other task or thread may still be at work in the transaction."""
        is_its_own = self._once_caller == task_or_thread and not self._was_open
        return is_its_own and _in_transaction(self._connection)

    async def roll_back(self) -> None:
        with self._logging():
            if inspect.isawaitable(result := self._connection.rollback()):
                await result

    def roll_back_blocking(self) -> None:
        with self._logging():
            self._connection.rollback()

    @contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
            is_open = _in_transaction(self._connection)
            outcome = "and rollback() did not end it" if is_open else "so that was rolled back"
        except Exception as error:  # the call's own error is the one to report
            outcome = f"and the rollback failed too ({error})"
        logger.warning(
            "%s: a call failed after ctx.once and left its transaction open, %s. "
            "Put the transaction in a `with` block", self._handler, outcome,
        )  # fmt: skip


def _in_transaction(db: Any) -> bool:
    with suppress(Exception):  # it is closed, or its library does not tell
        if (is_open := getattr(db, "in_transaction", None)) is None:
            return db.info.transaction_status.name in ("INTRANS", "INERROR")  # psycopg
        return bool(is_open() if callable(is_open) else is_open)
    return False


def current_task_or_thread() -> object:
    if trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_task()
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.get_ident()
