"""The file format. The tables have a prefix, so an application's own may share the file.

Triggers keep the order of each key, so a plain INSERT sends a message and a DELETE settles one.
"""

from sqlite3 import Connection

from ..._util.errors import ConfigurationError

VERSION = 2

# The states of a message. Of those with one key only the first is ever READY, so a long backlog
# on one key is never scanned in search of the others. A DEFERRED one waits for its retry.
READY, BEHIND, LEASED, DEFERRED = 2, 3, 4, 5

# SQLite stores 0, 1 and NULL in no bytes, and a row that grows splits its page. The states, and
# these stand-ins, take as much room as a real lease or time, which is thus written in place.
NO_LEASE, NO_TIME = -(2**62), -0.5

#: The order of the ready rows. A retry that falls due gets a `place` behind the others.
PLACE = "ifnull(place, id)"

NOW = "(julianday('now') - 2440587.5) * 86400"
TYPE_HEADER = """ifnull(CASE WHEN json_valid(CAST(headers AS TEXT))
    THEN json_extract(CAST(headers AS TEXT), '$.type') END, '')"""

#: The key and the type of a row that names no type, or whose key is text.
KEY_AND_TYPE = f"CAST(key AS BLOB), CASE type WHEN '' THEN {TYPE_HEADER} ELSE type END"


def free_state(row: str) -> str:
    """SQL for the state of a stored row that nobody holds and that waits for no time."""
    return f"""CASE WHEN {row}.key IS NOT NULL AND EXISTS (
        SELECT 1 FROM nexus_messages AS earlier WHERE earlier.queue = {row}.queue
            AND earlier.key = CAST({row}.key AS BLOB) AND earlier.id < {row}.id
    ) THEN {BEHIND} ELSE {READY} END"""


def state_at_the_back(queue: str, key: str) -> str:
    """SQL for the state of a new row. A trigger would set it, but by writing the row again."""
    return f"""CASE WHEN {key} IS NOT NULL AND EXISTS (
        SELECT 1 FROM nexus_messages WHERE queue = {queue} AND key = {key}
    ) THEN {BEHIND} ELSE {READY} END"""


# The body is last, so that reading the other columns never walks through it.
_MESSAGE = f"""
        sent_at REAL DEFAULT ({NOW}) CHECK (typeof(sent_at) IN ('real', 'null')),
        message_id TEXT,
        type TEXT NOT NULL DEFAULT '',
        key BLOB,
        headers TEXT NOT NULL DEFAULT '{{}}',
        body BLOB"""

QUEUE_TABLES = (
    # `renewed` and `deadline` are uptimes. The other times are on the wall clock.
    f"""CREATE TABLE nexus_messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        queue TEXT NOT NULL DEFAULT 'default',
        state INTEGER NOT NULL DEFAULT {READY},
        lease INTEGER NOT NULL DEFAULT {NO_LEASE},
        renewed REAL NOT NULL DEFAULT {NO_TIME},
        deadline REAL NOT NULL DEFAULT {NO_TIME},
        due REAL NOT NULL DEFAULT {NO_TIME} CHECK (typeof(due) = 'real'),
        place INTEGER,
        attempts INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0,
        suspect INTEGER NOT NULL DEFAULT 0,{_MESSAGE}
    )""",
    f"""CREATE TABLE nexus_delays (
        id INTEGER PRIMARY KEY,
        queue TEXT NOT NULL DEFAULT 'default',
        due REAL NOT NULL CHECK (typeof(due) = 'real'),
        follows INTEGER NOT NULL DEFAULT 0,{_MESSAGE}
    )""",
)

# A parked message keeps the id that it has in the logs.
FAILED_TABLE = (
    """CREATE TABLE nexus_failed (
        id INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        failed_at REAL NOT NULL,
        attempts INTEGER NOT NULL,
        error TEXT NOT NULL,
        traceback TEXT NOT NULL,
        key BLOB,
        headers TEXT NOT NULL,
        body BLOB,
        sent_at REAL,
        message_id TEXT
    )""",
    "CREATE INDEX nexus_failed_by_queue ON nexus_failed (queue)",
)

# It is made on first use. The second constraint is only there for its index.
ENTRIES_TABLE = """CREATE TABLE IF NOT EXISTS nexus_entries (
    id INTEGER PRIMARY KEY, queue TEXT NOT NULL, name TEXT NOT NULL, expires REAL NOT NULL,
    value BLOB NOT NULL, UNIQUE (queue, name), UNIQUE (expires, id)
)"""

_DELAYS_OF_KEY = "FROM nexus_delays WHERE queue = new.queue AND key = CAST(new.key AS BLOB)"

INDEXES_AND_TRIGGERS = (
    f"CREATE INDEX nexus_messages_ready ON nexus_messages (queue, {PLACE}) WHERE state = {READY}",
    f"""CREATE INDEX nexus_messages_leased ON nexus_messages (queue, deadline)
        WHERE state = {LEASED}""",
    f"""CREATE INDEX nexus_messages_deferred ON nexus_messages (queue, due)
        WHERE state = {DEFERRED}""",
    f"""CREATE INDEX nexus_messages_by_type ON nexus_messages (queue, state, type, {PLACE})
        WHERE state = {READY} OR state = {BEHIND} OR state = {DEFERRED}""",
    "CREATE INDEX nexus_messages_by_key ON nexus_messages (queue, key) WHERE key IS NOT NULL",
    "CREATE INDEX nexus_delays_by_due ON nexus_delays (queue, due)",
    "CREATE INDEX nexus_delays_by_type ON nexus_delays (queue, type, due)",
    """CREATE INDEX nexus_delays_by_key ON nexus_delays (queue, key, follows, due)
        WHERE key IS NOT NULL""",
    f"""CREATE TRIGGER nexus_next_of_key AFTER DELETE ON nexus_messages WHEN old.key IS NOT NULL
    BEGIN
        UPDATE OR FAIL nexus_messages SET state = {READY} WHERE state = {BEHIND} AND id = (
            SELECT min(id) FROM nexus_messages WHERE queue = old.queue AND key = old.key
        );
    END""",
    # Due rows move into the queue a slice at a time. Until its key's have, a new message follows
    # them through their table. So does every later one, even if the clock is set back meanwhile.
    f"""CREATE TRIGGER nexus_follow_due_delays BEFORE INSERT ON nexus_messages
    WHEN new.key IS NOT NULL AND new.due = {NO_TIME} AND (
        EXISTS (SELECT 1 {_DELAYS_OF_KEY} AND follows = 0 AND due <= {NOW})
        OR EXISTS (SELECT 1 {_DELAYS_OF_KEY} AND follows = 1)
    )
    BEGIN
        INSERT INTO nexus_delays
            (queue, follows, due, sent_at, message_id, type, key, headers, body)
        VALUES (
            new.queue, 1,
            max({NOW}, ifnull((SELECT max(due) {_DELAYS_OF_KEY} AND follows = 1), 0)),
            new.sent_at, new.message_id, new.type, new.key, new.headers, new.body
        );
        SELECT RAISE(IGNORE);
    END""",
    f"""CREATE TRIGGER nexus_complete_message AFTER INSERT ON nexus_messages
    WHEN new.type = '' OR new.key IS NOT NULL
        AND (typeof(new.key) != 'blob' OR new.state != {free_state("new")})
    BEGIN
        UPDATE nexus_messages SET (key, type) = ({KEY_AND_TYPE}), state = {free_state("new")}
        WHERE id = new.id;
    END""",
    f"""CREATE TRIGGER nexus_complete_delay AFTER INSERT ON nexus_delays
    WHEN new.type = '' OR typeof(new.key) NOT IN ('blob', 'null')
    BEGIN
        UPDATE nexus_delays SET (key, type) = ({KEY_AND_TYPE}) WHERE id = new.id;
    END""",
)

CREATION = (
    "CREATE TABLE nexus_schema (version INTEGER NOT NULL)",
    f"INSERT INTO nexus_schema VALUES ({VERSION})",
    *QUEUE_TABLES,
    *FAILED_TABLE,
    *INDEXES_AND_TRIGGERS,
)


def create(db: Connection) -> None:
    for statement in CREATION:
        db.execute(statement)


def version_of(db: Connection, path: str) -> int | None:
    """`None` if the file has no queue yet. A format that this code cannot read is refused."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'nexus_schema'").fetchall():
        return None
    [(version,)] = db.execute("SELECT max(version) FROM nexus_schema").fetchall()
    if version not in (1, VERSION):
        raise ConfigurationError(
            f"{path} has schema version {version!r}, but this nexus-trio reads version {VERSION}; "
            "upgrade nexus-trio. The file was not changed"
        )
    return int(version)
