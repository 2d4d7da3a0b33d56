"""What a `postgresql://` DSN says: libpq's parameters, and the queue's own."""

import os
from collections.abc import Mapping
from typing import Self

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..._util.errors import ConfigurationError
from ...messenger.transport import MAX_MESSAGE_SIZE
from ..dsn import Dsn, parse_bool, parse_seconds, parse_size
from .schema import parse_queue, parse_schema

_OWN = {
    "queue": parse_queue,
    "schema": parse_schema,
    "auto_setup": parse_bool,
    "redeliver_timeout": parse_seconds,
    "max_message_size": parse_size,
}
# Each gives way to the DSN, and to its variable.
_DEFAULTS = {
    ("connect_timeout", "PGCONNECT_TIMEOUT"): "5",
    ("target_session_attrs", "PGTARGETSESSIONATTRS"): "read-write",
}
# These have no variable. Firewalls forget a connection that is silent for a few minutes.
_PLAIN_DEFAULTS = {"fallback_application_name": "nexus-trio", "keepalives_idle": "60"}


@attrs.frozen
class Settings:
    libpq: Mapping[str, str] = attrs.field(repr=False)
    queue: str = "default"
    #: `None` leaves it to the search path.
    schema: str | None = None
    auto_setup: bool = True
    redeliver_timeout: float = 30
    max_message_size: int = MAX_MESSAGE_SIZE

    @classmethod
    def from_dsn(cls, dsn: Dsn) -> Self:
        theirs = {each.keyword.decode(): _parse_text for each in psycopg.pq.Conninfo.get_defaults()}
        options = dsn.options(**theirs, **_OWN)
        own = {name: options.pop(name) for name in _OWN if name in options}
        defaults = {
            name: value for (name, var), value in _DEFAULTS.items() if var not in os.environ
        }
        libpq = {**_PLAIN_DEFAULTS, **defaults, **_place(dsn), **options}
        return cls({**libpq, "client_encoding": "UTF8"}, **own)

    @property
    def server(self) -> str:
        """For error messages."""
        address = ":".join(self.libpq[part] for part in ("host", "port") if part in self.libpq)
        return f"PostgreSQL at {address}" if "host" in self.libpq else "PostgreSQL"


def _place(dsn: Dsn) -> dict[str, str]:
    """The user, password, hosts, ports and database."""
    if dsn.authority.count("@") > 1:  # or a piece of the password would pass for the host
        raise ConfigurationError("in a DSN's user or password, write @ as %40")
    try:
        parts = conninfo_to_dict(f"postgresql://{dsn.authority}{dsn.path}")
    except (psycopg.Error, UnicodeError):  # its text would quote the password
        parts = None
    if parts is None or not all(
        port.isdecimal() for port in str(parts.get("port", "")).split(",") if port
    ):
        raise ConfigurationError(
            "expected postgresql://user:password@host:port/database, with odd characters "
            "percent-encoded: write % as %25"
        )
    return {name: str(value) for name, value in parts.items()}


def _parse_text(value: object) -> str:
    text = str(value)
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError("expected text in UTF-8, without a NUL")
    return text
