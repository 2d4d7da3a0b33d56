"""A connection that shares the file's write lock, its log and its disk with other processes."""

import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .disk import Disk
from .flusher import Flusher
from .lock import BUSY_SECONDS, Turn, Urgency, begin
from .log import COOKIES, STAMP_UNIT

# When the log is longer than this, a commit copies it into the file.
LONG_LOG = 16 * 2**20
# In multiples of that: when a commit copies it, and when it stops other writers to do so. Senders
# wait for more, so that they do not pay for what workers wrote.
_WORKERS_LIMITS, _SENDERS_LIMITS = (1, 3), (2.5, 6)


class Connection(sqlite3.Connection):
    def __init__(self, path: str) -> None:
        super().__init__(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        self.path = path
        self.disk = Disk(path)
        #: SQLite's last connection copies the log into the file, even if that was overwritten.
        self.checkpoints_on_close = True
        self._second = sqlite3.connect(
            path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._page_size = 0
        self._restart_log_at = 0.0
        self._turn = Turn()
        self._flusher = Flusher(f"{path}-wal")

    def use_the_log(self) -> None:
        for db in (self, self._second):
            _set(db, fullfsync="ON")  # on macOS, a plain fsync leaves the data in the drive's cache
            _set(db, journal_mode="WAL", synchronous="NORMAL", secure_delete="FAST")
            _set(db, wal_autocheckpoint=0, journal_size_limit=LONG_LOG)  # see `checkpoint`
            db.execute("PRAGMA schema_version").fetchall()  # the first read opens the log
        [(self._page_size,)] = self.execute("PRAGMA page_size").fetchall()

    def tune(self) -> None:
        # A batch rewrites more than the default cache holds, and the undo log of one
        # statement would otherwise go through a temporary file.
        _set(self, cache_size=-8192, temp_store="MEMORY")
        for db in (self, self._second):
            _set(db, busy_timeout=0)  # `begin` does the waiting

    def close(self) -> None:
        self._flusher.close()
        self._second.close()
        if not self.checkpoints_on_close:
            self.interrupt()  # Python 3.11 cannot set SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE
        super().close()

    @contextmanager
    def transaction(
        self, urgency: Urgency = Urgency.NORMAL, log_limits: tuple[float, float] = _WORKERS_LIMITS
    ) -> Iterator[None]:
        self._turn.let_others_in()
        begin(self, urgency)
        self._turn.locked()
        with ExitStack() as after_the_commit, self:
            yield
            # A log that left the file no room to grow could never be copied, nor start again.
            if self.disk.is_tight() and (growth := self.growth()) > 0:
                after_the_commit.callback(self.checkpoint, whole=True)
                after_the_commit.enter_context(self.disk.holding(growth))
        self._keep_the_log_short(*log_limits)
        self._turn.unlocked()

    @contextmanager
    def senders_transaction(self) -> Iterator[None]:
        """Only a send waits for the disk. An ack that a power cut undoes is merely a repeat."""
        _set(self, synchronous="FULL")
        try:
            with self.transaction(log_limits=_SENDERS_LIMITS):
                yield
        finally:
            _set(self, synchronous="NORMAL")

    def checkpoint(self, *, whole: bool = False) -> None:
        """Copy what can be copied of the log into the file. `whole` holds writers back meanwhile.

        Before 3.51.3, SQLite corrupts the file if a writer starts the log again just as a
        checkpoint begins. A transaction on a second connection rules that out, even one that reads.
        """
        if whole:
            self.checkpoint()  # most of the copying is then done before any writer has to wait
        with suppress(sqlite3.OperationalError), self._second:
            if whole:
                begin(self._second, Urgency.HIGH)
            else:
                self._second.execute("BEGIN")
            self._second.execute("PRAGMA schema_version").fetchall()
            self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def stamp(self) -> None:
        """Move the schema cookie past that of any copy. All connections read the schema again.

        It only ever goes forward, and by a bounded step, which `Owner.disowns` relies on.
        """
        with suppress(sqlite3.OperationalError), self._second:
            begin(self._second, Urgency.HIGH)
            [(cookie,)] = self._second.execute("PRAGMA schema_version").fetchall()
            units = cookie // STAMP_UNIT + 2 + secrets.randbelow(2**16)
            _set(self._second, schema_version=units * STAMP_UNIT % COOKIES)

    def shorten_the_log(self, to_share: float) -> None:
        """SQLite cuts the log down at the first write after it was copied."""
        self.checkpoint(whole=True)
        _set(self._second, journal_size_limit=int(self._log_size() * to_share))
        self.stamp()
        _set(self._second, journal_size_limit=LONG_LOG)

    def growth(self) -> int:
        """How much larger the file will be once the log is copied into it."""
        return self.size_of("page_count") - os.path.getsize(self.path)

    def size_of(self, pages: str) -> int:
        """In bytes, the pages that this pragma counts."""
        return int(self.execute(f"PRAGMA {pages}").fetchall()[0][0]) * self._page_size

    def _log_size(self) -> int:
        return os.path.getsize(f"{self.path}-wal")

    def _keep_the_log_short(self, copy_at: float, restart_at: float) -> None:
        """The log starts again only if nobody writes while it is copied, which may be never."""
        with suppress(OSError):  # the commit stands whatever happens here
            length = self._log_size() / LONG_LOG
            if length > copy_at and self._flusher.has_flushed():
                self.checkpoint()
            if length <= restart_at:
                self._restart_log_at = 0
            elif length > self._restart_log_at:
                # A long read defeats it, and must not make every commit wait.
                self._restart_log_at = length + restart_at / 8
                self.checkpoint(whole=True)


def _set(db: sqlite3.Connection, **pragmas: object) -> None:
    for name, value in pragmas.items():
        db.execute(f"PRAGMA {name} = {value}")
