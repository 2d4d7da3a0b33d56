"""Finding the tables, creating them if need be, and checking what the role may do with them."""

from typing import Any

from psycopg import errors

from ..._util.errors import ConfigurationError, printable
from ...messenger.errors import TransportError
from .link import Connection, Link
from .schema import VERSION, quoted, script
from .settings import Settings

_OLDEST_SERVER = 13

SENDER, STATS, FAILED, WORKER = "sending", "counting messages", "the failed store", "a worker"
READING_STATE, WRITING_STATE = "reading a reply or a pause", "a unique message or a pause"
PURGE = "a purge"

_SENDING = {"nexus_messages": "INSERT", "nexus_ids": "USAGE"}
_NEEDS = {
    SENDER: _SENDING,
    STATS: {"nexus_messages": "SELECT", "nexus_failed": "SELECT"},
    FAILED: {**_SENDING, "nexus_failed": "SELECT DELETE"},
    PURGE: {
        "nexus_messages": "SELECT UPDATE DELETE",
        "nexus_ids": "USAGE",
        "nexus_flushes": "UPDATE",
    },
    READING_STATE: {"nexus_entries": "SELECT"},
    WRITING_STATE: {"nexus_entries": "SELECT INSERT UPDATE"},
    WORKER: {
        "nexus_entries": "SELECT INSERT UPDATE DELETE",
        "nexus_messages": "SELECT UPDATE DELETE",
        "nexus_failed": "SELECT INSERT",
        "nexus_floors": "SELECT INSERT DELETE",
        "nexus_epoch": "SELECT INSERT",
        "nexus_ids": "USAGE SELECT",
        "nexus_flushes": "UPDATE",
    },
}

_FIND = """
    SELECT coalesce(
        %s, (SELECT nspname FROM pg_class JOIN pg_namespace AS n ON n.oid = relnamespace
            WHERE pg_class.oid = to_regclass('nexus_schema')), current_schema())::text,
        current_database()::text"""
_EXISTS = """
    SELECT FROM pg_class JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE nspname = %s AND relname = 'nexus_schema'"""
_MISSING = """
    SELECT privilege || ' on ' || name
    FROM unnest(%(names)s::text[], %(privileges)s::text[]) AS needed (name, privilege)
    JOIN pg_class AS c ON relname = name JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE nspname = %(schema)s AND NOT CASE relkind
        WHEN 'S' THEN has_sequence_privilege(c.oid, privilege)
        ELSE has_table_privilege(c.oid, privilege) END
    UNION ALL
    SELECT 'EXECUTE on the functions nexus_*' FROM pg_namespace AS n
    WHERE nspname = %(schema)s AND EXISTS (
        SELECT FROM pg_proc AS p WHERE pronamespace = n.oid AND proname ^@ 'nexus_'
            AND NOT has_function_privilege(p.oid, 'EXECUTE'))"""


class Installation:
    """The tables and functions in one schema, which all of its queues share."""

    #: These are known once a link has connected.
    database: str
    schema: str
    #: What `nexus_installation()` returns there, and in no other database.
    identity: str

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._wanted = settings.schema
        self._checked: set[str] = set()

    @property
    def prefix(self) -> str:
        return quoted(self.schema)

    async def greet(self, connection: Connection) -> None:
        """For each new connection, since it may lead to a server that has lost the tables."""
        self._check_server(connection)
        [(schema, self.database)] = await _rows(connection, _FIND, [self._wanted])
        if schema is None:
            raise self._error("the search path has no schema that the role may use: set ?schema=")
        self.schema = self._wanted = schema
        if not await _rows(connection, _EXISTS, [schema]):
            await self._create(connection)
        try:
            [(version,)] = await _rows(
                connection, f"SELECT max(version) FROM {self.prefix}.nexus_schema"
            )
            if version != VERSION:
                raise ConfigurationError(
                    f"{self._settings.server}: the tables have schema version {version}, but this "
                    f"nexus-trio reads version {VERSION}; upgrade nexus-trio. They were not changed"
                )
            [(self.identity,)] = await _rows(
                connection, f"SELECT {self.prefix}.nexus_installation()"
            )
        except errors.InsufficientPrivilege as error:
            raise self._error(
                f"{error.diag.message_primary}. Every client needs USAGE on the schema, SELECT on "
                "nexus_schema, and EXECUTE on the functions nexus_*"
            ) from None

    async def require(self, role: str, link: Link) -> None:
        """Raise an error that names all that is missing. It costs one round trip, once."""
        if role in self._checked:
            return
        needs = [(name, each) for name, some in _NEEDS[role].items() for each in some.split()]
        names, privileges = map(list, zip(*needs, strict=True))
        values = {"schema": self.schema, "names": names, "privileges": privileges}
        if missing := await link.run(lambda connection: _rows(connection, _MISSING, values)):
            listed = ", ".join(each for (each,) in missing)
            raise self._error(f"the role lacks permissions that {role} needs: {listed}")
        self._checked.add(role)

    def _check_server(self, connection: Connection) -> None:
        encoding = connection.info.parameter_status("server_encoding")
        if connection.info.server_version < _OLDEST_SERVER * 10_000:
            problem = f"the server must be version {_OLDEST_SERVER} or later"
        elif encoding not in ("UTF8", "SQL_ASCII"):
            problem = f"the database's encoding must be UTF8, not {encoding}"
        else:
            return
        raise ConfigurationError(f"{self._settings.server}: {problem}")

    async def _create(self, connection: Connection) -> None:
        absent = f"the schema {printable(self.schema)} has no tables of nexus-trio"
        advice = "`nexus-trio schema APP` prints the SQL that creates them"
        if not self._settings.auto_setup:
            raise self._error(f"{absent}, and auto_setup is off. {advice}")
        try:
            # One message is one transaction. Whoever comes second waits, and finds a duplicate.
            await connection.execute(
                f"SELECT pg_advisory_xact_lock(1853388915, 0); {script(self.schema)}"
            )
        except (errors.InsufficientPrivilege, errors.InvalidSchemaName):
            raise self._error(f"{absent}, and the role may not create them. {advice}") from None
        except (errors.DuplicateTable, errors.DuplicateSchema, errors.UniqueViolation):
            if not await _rows(connection, _EXISTS, [self.schema]):
                raise

    def _error(self, cause: str) -> TransportError:
        return TransportError(f"{self._settings.server}: {cause}")


async def _rows(connection: Connection, query: str, values: Any = None) -> list[Any]:
    return await (await connection.execute(query, values)).fetchall()
