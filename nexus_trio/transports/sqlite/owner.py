"""`<file>-owner`: a note of which file the log belongs to.

SQLite finds a file's log by name alone. Put a backup in the file's place, and it applies the old
file's log to the backup. So we note the log's salt, with the file's inode and schema cookie, and
rename a log that has lost its file. A log that the note does not cover is left to SQLite.
"""

import fcntl
import itertools
import os
import sqlite3
import struct
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from ..._util.logs import Logger
from .log import COOKIES, STAMP_UNIT, cookies_in, descends_from, salt_of

logger = Logger("nexus_trio.sqlite")

_LAYOUT = struct.Struct(">8sqQQQQ")
# The salt in a note that is written before there is a log. It stands for whichever comes.
_ANY_SALT = bytes(8)
# How far stamps, and changes to the schema, may have moved the cookie on since a note was written.
_COOKIE_REACH = 2**28
# The cookie in a note that was written after the file had been replaced.
_REPLACED = -1


class _Note(NamedTuple):
    salt: bytes
    cookie: int
    file_inode: int
    own_inode: int
    log_inode: int
    index_inode: int

    def covers(self, salt: bytes) -> bool:
        """A process can be killed after it has started the log again, and before it notes that."""
        return bool(salt) and (self.salt == _ANY_SALT or descends_from(salt, self.salt))


class Owner:
    """One connection's hold on the note.

    Every connection to the file shares a lock on the note. Only one that has the lock to itself
    may rename a log, or delete the note. Opening raises `BlockingIOError` while others have yet
    to let go of a file that was replaced.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        if not os.path.exists(path):
            _create(path)
        file = os.stat(path)
        self.file_inode = file.st_ino
        self._fd = os.open(f"{path}-owner", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            with suppress(OSError):  # like the log, it is for whoever may use the file
                os.fchmod(self._fd, file.st_mode & 0o666)
                os.fchown(self._fd, file.st_uid if os.geteuid() == 0 else -1, file.st_gid)
            self._inode = os.fstat(self._fd).st_ino
            self._join()
        except BaseException:
            os.close(self._fd)
            raise

    def has_noted(self, salt: bytes) -> bool:
        return (note := self._read()) is not None and note.salt == salt

    def write(self, log: int) -> None:
        salt = salt_of(log)  # first, or the cookie might be older than the log
        if salt and (cookie := _cookie_in(self._path)) is not None:
            if inode_of(self._path) != self.file_inode:
                cookie = _REPLACED
            self._write(salt, cookie, *self._inodes_of_log(log))

    def disowns(self, log: int) -> bool:
        """True if the log was written for another file than the one that is there now."""
        note, salt = self._read(), salt_of(log)
        if note is None or not note.covers(salt):
            return False
        if note.file_inode != self.file_inode and self._has_stayed(note, log):
            return not self._is_copy_of_its_file(note, log)
        if note.salt == _ANY_SALT:
            return False
        cookie = _cookie_in(self._path)
        if cookie is None:
            fits = False
        elif salt == note.salt:
            fits = cookie == note.cookie or cookie in cookies_in(log)
        else:
            fits = (cookie - note.cookie) % COOKIES < _COOKIE_REACH
        # Others may have been writing all this while we read it.
        before = (note, salt, cookie)
        return not fits and (self._read(), salt_of(log), _cookie_in(self._path)) == before

    def close(self) -> None:
        with suppress(OSError):
            is_last = self._is_alone() and self._is_in_place()
            if is_last and (self.has_noted(_ANY_SALT) or not os.path.exists(f"{self._path}-wal")):
                os.unlink(f"{self._path}-owner")
        fcntl.flock(self._fd, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        os.close(self._fd)

    def _join(self) -> None:
        if not (alone := self._is_alone()):
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not self._is_in_place():
            raise BlockingIOError
        try:
            with open(f"{self._path}-wal", "rb") as log:
                salt, disowned = salt_of(log.fileno()), self.disowns(log.fileno())
        except FileNotFoundError:
            salt, disowned = b"", False
        note = self._read()
        is_of_another_file = note is not None and note.file_inode != self.file_inode
        if not alone:
            if disowned or is_of_another_file:
                raise BlockingIOError
            return
        if disowned:
            _rename_the_orphaned_log(self._path)
        if disowned or is_of_another_file or note is None or not note.covers(salt):
            self._write(_ANY_SALT, cookie=0, log_inode=0, index_inode=0)
        fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _is_alone(self) -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _is_in_place(self) -> bool:
        return inode_of(f"{self._path}-owner") == self._inode

    def _is_copy_of_its_file(self, note: _Note, log: int) -> bool:
        """Only a copy byte for byte keeps a stamp. SQLite's backups count on from it, or from 0."""
        if note.cookie == _REPLACED or note.salt != salt_of(log):
            return False
        if not (cookie := _cookie_in(self._path)) or cookie % STAMP_UNIT:
            return False
        return cookie == note.cookie or cookie in cookies_in(log)

    def _has_stayed(self, note: _Note, log: int) -> bool:
        """False for a copy of the whole folder, though some of its inodes may be the old ones."""
        return note.own_inode == self._inode and (
            note.salt == _ANY_SALT or (note.log_inode, note.index_inode) == self._inodes_of_log(log)
        )

    def _inodes_of_log(self, log: int) -> tuple[int, int]:
        return os.fstat(log).st_ino, inode_of(f"{self._path}-shm") or 0

    def _write(self, salt: bytes, cookie: int, log_inode: int, index_inode: int) -> None:
        note = _Note(salt, cookie, self.file_inode, self._inode, log_inode, index_inode)
        os.pwrite(self._fd, _LAYOUT.pack(*note), 0)

    def _read(self) -> _Note | None:
        raw = os.pread(self._fd, _LAYOUT.size, 0)
        return _Note(*_LAYOUT.unpack(raw)) if len(raw) == _LAYOUT.size else None


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def _cookie_in(path: str) -> int | None:
    """The schema cookie in the file itself, whatever its log says.

    SQLite must do the reading: closing a descriptor of our own would drop its locks on the file.
    """
    with closing(sqlite3.connect(f"{Path(path).as_uri()}?immutable=1&mode=ro", uri=True)) as db:
        try:
            db.execute("PRAGMA writable_schema = ON")  # accepts a file that a copy is extending
            return int(db.execute("PRAGMA schema_version").fetchall()[0][0])
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                return None
            raise


def _create(path: str) -> None:
    """A new file must inherit nothing from one that is gone, though that may still be open.

    The lock keeps a second process from removing what belongs to the new file.
    """
    with ExitStack() as stack:
        stack.callback(os.close, folder := os.open(os.path.dirname(path), os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)
        if not os.path.exists(path):
            _rename_the_orphaned_log(path)
            Path(f"{path}-owner").unlink(missing_ok=True)
            sqlite3.connect(path).close()


def _rename_the_orphaned_log(path: str) -> None:
    """It is kept, because it may hold the last messages of a file that was only moved."""
    Path(f"{path}-shm").unlink(missing_ok=True)
    names = (f"{path}-wal.{number}" for number in itertools.count(1))
    name = next(itertools.filterfalse(os.path.lexists, names))
    with suppress(FileNotFoundError):
        os.rename(f"{path}-wal", name)
        logger.warning("The log of an earlier %s was renamed to %s", path, name)
