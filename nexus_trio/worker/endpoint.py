"""A queue that a worker uses."""

from collections.abc import Mapping
from typing import Any

import attrs

from .._util.errors import ConfigurationError
from ..messenger.serializer import Serializer
from ..transports.memory import MemoryBroker
from ..transports.opening import parse_dsn

DEFAULT = "default"


@attrs.frozen
class Endpoint:
    """A DSN, and how the worker uses it.

    `default` is the type of messages that do not name theirs. `serializer` replaces the JSON one.
    `options` add to the DSN's, and may be objects. With `consume=False` it is only sent to.
    """

    dsn: str = attrs.field(repr=False)  # it may hold a password
    default: type | None = None
    serializer: Serializer | None = None
    options: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    consume: bool = True

    def __attrs_post_init__(self) -> None:
        parse_dsn(self.dsn)
        if self.default is not None and self.serializer is not None:
            raise ConfigurationError(
                "an Endpoint takes `default` or `serializer`: its own serializer decides the type"
            )


def name_endpoints(given: str | Endpoint | Mapping[str, str | Endpoint]) -> dict[str, Endpoint]:
    named = given if isinstance(given, Mapping) else {DEFAULT: given}
    if not named or not all(isinstance(name, str) and name and "/" not in name for name in named):
        raise ConfigurationError("endpoints need names, without '/': Worker({'orders': dsn})")
    return {name: _with_own_queue(each) for name, each in named.items()}


def _with_own_queue(given: str | Endpoint) -> Endpoint:
    """Every connection to one `memory://` endpoint must reach the same queue."""
    endpoint = given if isinstance(given, Endpoint) else Endpoint(given)
    if parse_dsn(endpoint.dsn).scheme != "memory":
        return endpoint
    return attrs.evolve(endpoint, options={"broker": MemoryBroker(), **(endpoint.options or {})})


def choose_endpoint(endpoints: Mapping[str, object], name: str | None) -> str:
    """`name`, checked. With none, the only endpoint or the one named "default"."""
    if name is None and len(endpoints) == 1:
        (name,) = endpoints
    if (name or DEFAULT) not in endpoints:
        problem = "name an endpoint" if name is None else f"there is no endpoint {name!r}"
        raise ConfigurationError(f"{problem}; this worker has: {', '.join(endpoints)}")
    return name or DEFAULT
