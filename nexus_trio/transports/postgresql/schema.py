"""The SQL that creates the tables and functions. This needs no driver."""

import re
from importlib.resources import files

from ..dsn import parse_name

VERSION = 1

_PARTS = ("tables", "sending", "state", "looking", "lanes", "fetching", "settling", "on_call")

# A queue is empty one moment and has a million rows the next, so its statistics are always wrong.
# These settings leave the planner one way to run each statement, which is by the index.
_PLANS = """
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_material = off SET max_parallel_workers_per_gather = 0"""

_CREATE_SCHEMA = """\
DO $$ BEGIN
    CREATE SCHEMA IF NOT EXISTS {};
EXCEPTION WHEN insufficient_privilege THEN  -- which is raised even if the schema exists
END $$;
"""

# The functions keep the path that they are created under, where "$user" would mean their caller.
_NARROW_PATH = """\
DO $$ BEGIN
    PERFORM set_config('nexus_trio.path', current_setting('search_path'), true);
    PERFORM set_config('search_path', quote_ident(current_schema()) || ', pg_temp', true);
END $$;
"""
_RESTORE_PATH = """
DO $$ BEGIN
    PERFORM set_config('search_path', current_setting('nexus_trio.path'), true);
END $$;
"""


def script(schema: str | None) -> str:
    """With no `schema`, everything goes where the search path leads."""
    folder = files(__package__) / "sql"
    text = "\n".join((folder / f"{part}.sql").read_text("utf-8") for part in _PARTS)
    if schema is None:
        start, prefix, path = _NARROW_PATH, "", "FROM CURRENT"
        text += _RESTORE_PATH
    else:
        name = quoted(schema)
        start, prefix, path = _CREATE_SCHEMA.format(name), f"{name}.", f"= {name}, pg_temp"
    text = text.replace(" @plans@", _PLANS).replace("@path@", f"SET search_path {path}")
    title = f"-- The tables and functions of nexus-trio, version {VERSION}.\n\n"
    return title + start + text.replace("@schema@", prefix)


def quoted(name: str) -> str:
    """An identifier, with no character in it that a driver could take for a placeholder."""
    escaped = re.sub(r"[^\w -]", lambda odd: f"\\+{ord(odd[0]):06X}", name)
    return f'"{name}"' if escaped == name else f'U&"{escaped}"'


def parse_schema(text: object) -> str:
    return _parse_short_name(text, 63)  # the server would cut a longer one short


def parse_queue(text: object) -> str:
    return _parse_short_name(text, 255)


def _parse_short_name(text: object, longest: int) -> str:
    name = parse_name(text)
    if "\0" in name or len(name.encode()) > longest:
        raise ValueError(f"expected a name of at most {longest} bytes, without a NUL")
    return name
