"""The file format. The tables have a prefix, so an application's own may share the file."""

import sqlite3

from ..._util.errors import ConfigurationError

VERSION = 1

# The states of a message. Of those with one key only the first is ever READY, so a long backlog
# on one key is never scanned in search of the others.
READY, BEHIND, LEASED = 2, 3, 4

# SQLite stores 0 and 1 in no bytes, and a row that grows splits its page. The states, and these
# values for a row that nobody holds, take as much room as a lease, which is thus written in place.
NO_LEASE, NO_EXPIRY = -(2**62), -0.5

_STATEMENTS = (
    "CREATE TABLE nexus_schema (version INTEGER NOT NULL)",
    f"INSERT INTO nexus_schema VALUES ({VERSION})",
    # The body is last in each table, so that reading the other columns never walks through it.
    f"""CREATE TABLE nexus_messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        queue TEXT NOT NULL,
        state INTEGER NOT NULL,
        lease INTEGER NOT NULL DEFAULT {NO_LEASE},
        expires REAL NOT NULL DEFAULT {NO_EXPIRY},
        attempts INTEGER NOT NULL DEFAULT 0,
        suspect INTEGER NOT NULL DEFAULT 0,
        key BLOB,
        headers TEXT NOT NULL,
        body BLOB
    )""",
    "CREATE INDEX nexus_messages_by_state ON nexus_messages (queue, state, expires)",
    "CREATE INDEX nexus_messages_by_key ON nexus_messages (queue, key) WHERE key IS NOT NULL",
    f"""CREATE TRIGGER nexus_next_of_key AFTER DELETE ON nexus_messages WHEN old.key IS NOT NULL
    BEGIN
        UPDATE nexus_messages SET state = {READY} WHERE state = {BEHIND} AND id = (
            SELECT min(id) FROM nexus_messages WHERE queue = old.queue AND key = old.key
        );
    END""",
    """CREATE TABLE nexus_delayed (
        id INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        due REAL NOT NULL,
        key BLOB,
        headers TEXT NOT NULL,
        body BLOB
    )""",
    "CREATE INDEX nexus_delayed_by_due ON nexus_delayed (queue, due)",
    # A parked message keeps the id that it has in the logs.
    """CREATE TABLE nexus_failed (
        id INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        failed_at REAL NOT NULL,
        attempts INTEGER NOT NULL,
        error TEXT NOT NULL,
        traceback TEXT NOT NULL,
        key BLOB,
        headers TEXT NOT NULL,
        body BLOB
    )""",
    "CREATE INDEX nexus_failed_by_queue ON nexus_failed (queue)",
)


def prepare(connection: sqlite3.Connection, path: str) -> None:
    """Create the tables if they are missing. A newer format is refused before any write."""
    exists = _check(connection, path)
    connection.execute("PRAGMA journal_mode = WAL")
    if not exists:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not _check(connection, path):  # another process may have been quicker
                for statement in _STATEMENTS:
                    connection.execute(statement)


def _check(connection: sqlite3.Connection, path: str) -> bool:
    found = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'nexus_schema'")
    if not found.fetchall():
        return False
    [(version,)] = connection.execute("SELECT max(version) FROM nexus_schema").fetchall()
    if version != VERSION:
        raise ConfigurationError(
            f"{path} has schema version {version!r}, but this nexus-trio reads version {VERSION}; "
            "upgrade nexus-trio. The file was not changed"
        )
    return True
