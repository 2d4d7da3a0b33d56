"""One connection, used from a thread, so that the Trio loop never waits for the disk."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing, suppress
from typing import Concatenate, ParamSpec, TypeVar

import trio

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.errors import TransportError
from . import upkeep
from .connection import Connection
from .disk import DiskFullError, is_full
from .file import OpenFile
from .lock import is_busy
from .thread import OwnThread

logger = Logger("nexus_trio.sqlite")

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "the transport was used after its `async with` block"
_COMPLAIN_SECONDS = 10
_FORGET_SECONDS = 1
_TIDY_SECONDS, _PAUSE_AFTER_A_FAILURE = 1, 600


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        self._file: OpenFile | None = None
        self._closed = False
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        self._forget_at = 0.0
        self._thread = OwnThread(when_idle=self._look_after_the_file)

    async def call(
        self,
        work: Callable[Concatenate[Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `work(connection, ...)`, waiting for other processes as long as it takes.

        If this is cancelled, the work was not done.
        """
        complain_at = trio.current_time() + _COMPLAIN_SECONDS
        while not self._closed:
            with suppress(BlockingIOError):
                return await self._thread.run(
                    lambda: self._try(lambda db: work(db, *args, **kwargs))
                )
            if trio.current_time() >= complain_at:
                logger.warning(
                    "Still waiting for another process, or for a transaction that this program "
                    "has left open, to unlock %s", self.path,
                )  # fmt: skip
                complain_at += 6 * _COMPLAIN_SECONDS
            await trio.sleep(0.001)
        raise trio.ClosedResourceError(_CLOSED)

    def polling(
        self, look: Callable[[Connection], bool], seconds: float, on_found: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Within the block, look once in so many seconds until that finds something, or fails."""
        return self._thread.polling(lambda: self._closed or self._try(look), seconds, on_found)

    def another(self) -> "aclosing[Database]":
        """For a long read, which would keep this thread from its sends and renewals."""
        if self._closed:
            raise trio.ClosedResourceError(_CLOSED)
        return aclosing(Database(self.path))

    async def tidy(self) -> None:
        """Call this when there is nothing else to do. Most calls return at once."""
        if time.monotonic() >= self._tidy_at and self._file is not None:
            await self._thread.run(self._look_after_the_file)

    async def aclose(self) -> None:
        self._closed = True
        try:
            with trio.CancelScope(shield=True):
                await self._thread.run(self._leave)
        finally:
            self._thread.stop()

    # The rest runs in the thread.

    def _try(self, work: Callable[[Connection], T]) -> T:
        """Raises `BlockingIOError` if another process is in the way."""
        try:
            self._let_go_if_moved()
            if self._file is None:
                self._file = OpenFile(self.path)
            if (now := time.monotonic()) >= self._forget_at:
                self._forget_at = now + _FORGET_SECONDS
                upkeep.forget_statistics(self._file.db)
            try:
                return _with_room(self._file.db, work)
            finally:
                self._file.note_the_log()
        except BlockingIOError:
            time.sleep(0.01)  # unlike SQLite's locks, ours were not waited for
            raise
        except (OSError, sqlite3.Error) as error:
            if is_busy(error):
                raise BlockingIOError from error
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB and self._file is None:
                raise ConfigurationError(f"{self.path} is not a SQLite database") from None
            if code == sqlite3.SQLITE_ERROR:  # a restore may have brought back an older format
                self._disconnect()
            if is_full(error):
                raise DiskFullError(f"{self.path}: no room to write: {error}") from error
            raise TransportError(f"{self.path}: {error}") from error

    def _let_go_if_moved(self) -> None:
        # Or we would go on polling a deleted file, while producers fill a new one.
        if self._file is not None and not self._file.is_in_place():
            logger.warning("%s or its log was deleted or replaced, and is opened anew", self.path)
            self._disconnect()

    def _look_after_the_file(self) -> None:
        """Even an idle sender must let go of a replaced file, since others wait for that."""
        with suppress(OSError, sqlite3.Error):  # the next call reports what still matters
            self._let_go_if_moved()
            if self._file is not None:
                self._file.note_the_log()
                if time.monotonic() >= self._tidy_at:
                    self._tidy(self._file)

    def _tidy(self, file: OpenFile) -> None:
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        try:
            upkeep.tidy(file.db)
        except sqlite3.Error as error:
            if not is_busy(error):
                logger.warning("Could not shrink %s: %s", self.path, error)
                self._tidy_at += _PAUSE_AFTER_A_FAILURE
        file.note_the_log()

    def _leave(self) -> None:
        self._tidy_at = 0
        self._look_after_the_file()
        self._disconnect()

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _with_room(db: Connection, work: Callable[[Connection], T]) -> T:
    """On a full disk, a log that has been copied into the file is room to write in again."""
    try:
        return work(db)
    except Exception as error:
        if not is_full(error):
            raise
        if isinstance(error, OSError):  # it is the file that needs room, and not the log
            db.shorten_the_log(to_share=0.5)
        db.checkpoint(whole=True)
    return work(db)
