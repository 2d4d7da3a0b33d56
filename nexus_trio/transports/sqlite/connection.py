"""A connection that shares the file's one write lock, and its log, with other processes."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A thread cannot be cancelled, so it waits for a lock only this long before asking Trio again.
_BUSY_MS = 100
# SQLite's lock has no queue: it goes to whoever tries first. So a sender tries every millisecond,
# and whoever has kept it for a whole turn leaves it free for a little longer than that.
_TURN_SECONDS, _GAP_SECONDS = 0.025, 0.003
# When the log has this many pages, a commit copies them into the file. Senders wait for more, so
# that they do not pay for what workers wrote.
_WORKERS_LOG_PAGES, _SENDERS_LOG_PAGES = 4000, 10_000
LONGEST_LOG = 48 * 2**20
_RESTART_MS = 30


class Connection(sqlite3.Connection):
    def __init__(self, path: str) -> None:
        real = os.path.realpath(path)
        if not os.path.exists(real):
            _clear_the_way(real)
        super().__init__(
            path, timeout=_BUSY_MS / 1000, isolation_level=None, check_same_thread=False
        )
        self._log = f"{real}-wal"
        self._restart_log_at = 0
        self._turn_began = self._unlocked_at = 0.0

    def tune(self) -> None:
        # A batch rewrites more than the default cache holds, and the undo log of one
        # statement would otherwise go through a temporary file.
        self._set(cache_size=-8192, temp_store="MEMORY")
        self._set(synchronous="NORMAL", wal_autocheckpoint=_WORKERS_LOG_PAGES)
        self._set(journal_size_limit=LONGEST_LOG)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._let_others_in()
        self.execute("BEGIN IMMEDIATE")  # a reader that turns writer may fail without waiting
        with self._holding_the_lock(LONGEST_LOG):
            yield

    @contextmanager
    def senders_transaction(self) -> Iterator[None]:
        """One that goes ahead of the workers', and that waits for the disk.

        Only a send waits for the disk. An ack that a power cut undoes is merely a repeat.
        """
        self._let_others_in()
        self._set(synchronous="FULL", wal_autocheckpoint=_SENDERS_LOG_PAGES)
        try:
            self._begin_eagerly()
            with self._holding_the_lock(2 * LONGEST_LOG):
                yield
        finally:
            self._set(synchronous="NORMAL", wal_autocheckpoint=_WORKERS_LOG_PAGES)

    def _let_others_in(self) -> None:
        if self._unlocked_at - self._turn_began > _TURN_SECONDS:
            time.sleep(max(self._unlocked_at + _GAP_SECONDS - time.monotonic(), 0))

    def _begin_eagerly(self) -> None:
        with self._waiting_at_most(1):  # left to itself, SQLite tries ever more rarely
            for _ in range(_BUSY_MS):
                with suppress(sqlite3.OperationalError):
                    self.execute("BEGIN IMMEDIATE")
                    return
            self.execute("BEGIN IMMEDIATE")

    @contextmanager
    def _holding_the_lock(self, longest_log: int) -> Iterator[None]:
        if (now := time.monotonic()) >= self._unlocked_at + _GAP_SECONDS:
            self._turn_began = now
        with self:
            yield
        self._keep_the_log_under(longest_log)
        self._unlocked_at = time.monotonic()

    def _keep_the_log_under(self, longest: int) -> None:
        """The log starts again only if nobody writes while it is copied, which may be never.

        This holds writers back while the rest is copied. The commit stands whatever happens here.
        """
        with suppress(OSError, sqlite3.OperationalError):
            size = os.path.getsize(self._log)
            if size <= longest:
                self._restart_log_at = 0
            elif size > self._restart_log_at:
                # A long read defeats it, and must not make every commit wait.
                self._restart_log_at = size + longest // 8
                with self._waiting_at_most(_RESTART_MS):
                    self.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    @contextmanager
    def _waiting_at_most(self, milliseconds: int) -> Iterator[None]:
        self._set(busy_timeout=milliseconds)
        try:
            yield
        finally:
            self._set(busy_timeout=_BUSY_MS)

    def _set(self, **pragmas: object) -> None:
        for name, value in pragmas.items():
            self.execute(f"PRAGMA {name} = {value}")


def _clear_the_way(path: str) -> None:
    """A deleted file's log and its index may still be open, and a new file must not inherit them.

    The lock keeps a second process from removing those of the new file.
    """
    with suppress(OSError), ExitStack() as stack:  # SQLite says why, if it cannot make the file
        stack.callback(os.close, folder := os.open(os.path.dirname(path), os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not os.path.exists(path):
            for ending in ("-wal", "-shm"):
                Path(path + ending).unlink(missing_ok=True)
            sqlite3.connect(path).close()
