"""An open file, which may be moved, deleted or replaced at any moment."""

import os
import sqlite3
import time
from contextlib import ExitStack, closing, suppress

from ..._util.logs import Logger
from . import migration, needs, schema
from .connection import Connection
from .log import salt_of
from .owner import Owner, inode_of

logger = Logger("nexus_trio.sqlite")

# How often a file that seems unchanged is checked all the same, with what lies beside it.
_LOOK_SECONDS = 0.5
# A file that was written this recently may be a copy that is not finished.
_SETTLE_SECONDS = 0.5


class OpenFile:
    """A connection to the file, with its tables ready, and with its log noted as its own."""

    def __init__(self, path: str) -> None:
        self._path, self._real = path, os.path.realpath(path)
        self._salt: bytes | None = None
        self._written_at, self._looked_at = 0, 0.0
        needs.check_permissions(self._real)
        with ExitStack() as stack:
            self._owner = stack.enter_context(closing(Owner(self._real)))
            _wait_for_users_of_a_deleted_log(self._real)
            is_first = not os.path.exists(f"{self._real}-wal")
            self.db = stack.enter_context(closing(Connection(self._real)))
            if inode_of(self._real) != self._owner.file_inode:  # before SQLite reads any log
                raise BlockingIOError
            self._set_up_tables()
            self.db.tune()
            self._log = stack.enter_context(open(f"{self._real}-wal", "rb")).fileno()
            self._parts = self._inodes_of_parts()
            if is_first:  # from now on, the file differs from any copy that was made of it
                self.db.stamp()
                self.db.checkpoint()
            self.note_the_log()
            self._resources = stack.pop_all()

    def is_in_place(self) -> bool:
        """Cheap enough for every call. It raises `BlockingIOError` while a new file is written."""
        try:
            file = os.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if file.st_ino == self._owner.file_inode:
            now = time.monotonic()
            if file.st_ctime_ns == self._written_at and now < self._looked_at + _LOOK_SECONDS:
                return True
            if not self._owner.disowns(self._log):
                if self._inodes_of_parts() != self._parts:
                    return False
                self._written_at, self._looked_at = file.st_ctime_ns, now
                return True
        if abs(time.time() - file.st_mtime) < _SETTLE_SECONDS:
            raise BlockingIOError
        return False

    def note_the_log(self) -> None:
        """Call this after using the file: the log may have started again."""
        with suppress(OSError, sqlite3.Error):  # what was committed stands
            if (salt := salt_of(self._log)) != self._salt:
                self._salt = salt
                if not (self._owner.has_noted(salt) or self._owner.disowns(self._log)):
                    self.db.stamp()
                    self._owner.write(self._log)

    def close(self) -> None:
        with self._resources, suppress(OSError, sqlite3.Error):
            self.db.checkpoints_on_close = False
            parts = self._inodes_of_parts()
            if inode_of(self._real) == self._owner.file_inode:
                has_another_log = parts[0] not in (self._parts[0], None)
                if has_another_log or self._owner.disowns(self._log):
                    return
                self.db.checkpoints_on_close = True
                if parts == self._parts:
                    return
            # The file and its log have parted, and only our descriptors still lead to both.
            self.db.checkpoint(whole=True)
            self._owner.write(self._log)

    def _inodes_of_parts(self) -> list[int | None]:
        return [inode_of(self._real + ending) for ending in needs.ENDINGS]

    def _set_up_tables(self) -> None:
        """Create or upgrade them. A newer format is refused before any write."""
        version = schema.version_of(self.db, self._path)
        self.db.use_the_log()
        if version == schema.VERSION:
            return
        with self.db.transaction():
            version = schema.version_of(self.db, self._path)  # another may have been quicker
            if version is None:
                schema.create(self.db)
            elif version != schema.VERSION:
                logger.info("Upgrading %s to format %d", self._path, schema.VERSION)
                migration.upgrade(self.db)


def _wait_for_users_of_a_deleted_log(path: str) -> None:
    """A second log would corrupt the file. This fails as busy while anyone has the file open."""
    if not (os.path.exists(f"{path}-wal") and os.path.exists(f"{path}-shm")):
        with closing(sqlite3.connect(path, timeout=0)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("PRAGMA schema_version").fetchall()
