"""Rolling back a transaction that a call fails after `ctx.once`, and leaves open.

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
        self._called_once: object = None

    def note_call(self) -> None:
        # Such a transaction is a test's, or holds the work of messages that were acked.
        self._was_open, self._called_once = self._is_open(), None

    def note_once(self, connection: object) -> None:
        if connection is self._connection:
            self._called_once = current_task_or_thread()

    def is_left_open_by(self, task_or_thread: object) -> bool:
        """Any other task or thread may still be at work in the transaction."""
        return self._called_once == task_or_thread and not self._was_open and self._is_open()

    async def roll_back(self) -> None:
        with self._logging():
            if inspect.isawaitable(result := self._connection.rollback()):
                await result

    def roll_back_blocking(self) -> None:
        with self._logging():
            self._connection.rollback()

    def _is_open(self) -> bool:
        with suppress(Exception):  # it is closed, or its library does not tell
            if (is_open := getattr(self._connection, "in_transaction", None)) is None:
                return bool(self._connection.info.transaction_status)  # psycopg
            return bool(is_open() if callable(is_open) else is_open)
        return False

    @contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
            outcome = "and that is still open" if self._is_open() else "so that was rolled back"
        except Exception as error:  # the call's own error is the one to report
            outcome = f"and the rollback failed too ({error})"
        logger.warning(
            "%s: a call failed after ctx.once and left its transaction open, %s. "
            "Put the transaction in a `with` block", self._handler, outcome,
        )  # fmt: skip


def current_task_or_thread() -> object:
    if trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_task()
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.get_ident()
