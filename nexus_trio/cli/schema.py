"""`nexus-trio schema`."""

import click

from .._util.errors import ConfigurationError
from ..transports.dsn import POSTGRESQL
from ..transports.opening import parse_dsn
from ..transports.postgresql.schema import parse_schema, script
from ..worker.endpoint import choose_endpoint
from ..worker.transactions.records import POSTGRESQL_TABLE
from .app import load_worker_quietly
from .options import app_argument, endpoint_option
from .terminal.output import emit

_FOR_ONCE = (
    f"-- For ctx.once. It goes where the search path of your handlers leads.\n{POSTGRESQL_TABLE};"
)


@click.command()
@app_argument
@endpoint_option
@click.option("--once", is_flag=True, help="Print only the table that ctx.once needs.")
def schema(app: str, name: str | None, once: bool) -> None:
    """Print the SQL that creates the PostgreSQL tables. It does not connect."""
    endpoints = load_worker_quietly(app).endpoints
    if once:
        return emit(_FOR_ONCE)
    chosen = endpoints if name is None else [choose_endpoint(endpoints, name)]
    dsns = [parse_dsn(endpoints[each].dsn, endpoints[each].options) for each in chosen]
    # The queues of one schema share its tables.
    schemas = dict.fromkeys(dsn.query.get("schema") for dsn in dsns if dsn.scheme in POSTGRESQL)
    if not schemas:
        raise ConfigurationError(
            f"only PostgreSQL has a schema to print, and not the endpoint {' or '.join(chosen)}"
        )
    try:
        scripts = [script(None if each is None else parse_schema(each)) for each in schemas]
    except ValueError as error:
        raise ConfigurationError(f"the DSN option schema is wrong: {error}") from None
    return emit("\n".join([*scripts, _FOR_ONCE]))
