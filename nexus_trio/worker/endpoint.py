"""A queue that a worker uses."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from .._util.errors import ConfigurationError
from ..messenger.serializer import JsonSerializer, Serializer
from ..messenger.state import no_state
from ..messenger.type_names import class_of
from ..transports.dsn import POSTGRESQL
from ..transports.memory import MemoryBroker
from ..transports.opening import parse_dsn

DEFAULT = "default"


def _classes(given: Collection[type]) -> tuple[type, ...]:
    is_list = isinstance(given, Collection)
    if not is_list or not all(isinstance(class_of(each), type) for each in given):
        raise ConfigurationError("types takes a list of classes: Endpoint(dsn, types=[Webhook])")
    return tuple(map(class_of, given))


@attrs.frozen
class Endpoint:
    """A DSN, and how the worker uses it.

    `default` is the type of messages that do not name theirs. `serializer` replaces the JSON one.
    `options` add to the DSN's, and may be objects. With `consume=False` it is only sent to.
    Messages of the `types` go to this endpoint when their sender names none. With `forward_to` it
    is an outbox: the worker moves its messages, unread, to the endpoint of that name.
    """

    dsn: str = attrs.field(repr=False)  # it may hold a password
    default: type | None = None
    serializer: Serializer | None = None
    options: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    consume: bool = True
    types: tuple[type, ...] = attrs.field(default=(), converter=_classes)
    forward_to: str | None = None

    def __attrs_post_init__(self) -> None:
        parse_dsn(self.dsn)
        if self.forward_to is not None and not self.can_join_transactions:
            raise ConfigurationError("an outbox must be on SQLite or PostgreSQL")
        if self.forward_to is not None and (self.default or self.serializer):
            raise ConfigurationError(
                "an outbox takes no `default` or `serializer`: it writes as its `forward_to` does"
            )
        if self.default is not None and self.serializer is not None:
            raise ConfigurationError(
                "an Endpoint takes `default` or `serializer`: its own serializer decides the type"
            )

    @property
    def can_join_transactions(self) -> bool:
        """One in memory can only in the test kit."""
        return self._scheme in ("sqlite", "memory", *POSTGRESQL)

    @property
    def keeps_state(self) -> bool:
        """Whether its broker can have schedules, unique messages, replies and pauses."""
        return self._scheme not in ("kafka", "amqp", "amqps")

    @property
    def _scheme(self) -> str:
        return self.dsn.partition(":")[0].lower()

    def serializer_of(self, annotations: Iterable[Any]) -> Serializer:
        """For a program that reads these message types."""
        return self.serializer or JsonSerializer(*annotations, default=self.default)


EndpointsGiven: TypeAlias = str | Endpoint | Mapping[str, str | Endpoint]


def name_endpoints(given: EndpointsGiven) -> dict[str, Endpoint]:
    named = given if isinstance(given, Mapping) else {DEFAULT: given}
    if not named or not all(isinstance(name, str) and name and "/" not in name for name in named):
        raise ConfigurationError("endpoints need names, without '/': Worker({'orders': dsn})")
    endpoints = {name: _with_own_queue(each) for name, each in named.items()}
    homes: dict[type, str] = {}
    for name, endpoint in endpoints.items():
        if (to := endpoint.forward_to) is not None and (
            to not in endpoints or endpoints[to].forward_to is not None
        ):
            raise ConfigurationError(
                f"the forward_to of {name!r} must name an endpoint that is no outbox, not {to!r}"
            )
        if to is not None:
            _require_own_queue(name, endpoints)
        for cls in endpoint.types:
            if (other := homes.setdefault(cls, name)) != name:
                raise ConfigurationError(
                    f"{cls.__name__} is among the types of both {other!r} and {name!r}; "
                    "a message goes to one endpoint"
                )
    return endpoints


def _require_own_queue(outbox: str, endpoints: Mapping[str, Endpoint]) -> None:
    """On a shared queue, it would forward to itself for ever, or take another one's messages."""

    def place(endpoint: Endpoint) -> object:
        dsn = parse_dsn(endpoint.dsn, endpoint.options)
        given = {"queue": DEFAULT, **dsn.query}
        where = list(map(given.get, ("queue", "schema", "host", "port", "dbname", "broker")))
        return dsn.scheme in POSTGRESQL or dsn.scheme, dsn.authority, dsn.path, where

    own = endpoints[outbox]
    for name, other in endpoints.items():
        takes_others = other.consume and other.forward_to != own.forward_to
        if (name == own.forward_to or takes_others) and place(other) == place(own):
            raise ConfigurationError(
                f"the outbox {outbox!r} needs a queue of its own, and shares that of {name!r}; "
                "add queue=outbox to its DSN"
            )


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
        raise ConfigurationError(f"{problem}; the endpoints are: {', '.join(endpoints)}")
    return name or DEFAULT


def endpoint_for(endpoints: Mapping[str, Endpoint], cls: type, name: str | None) -> str:
    """Where a message goes: to `name`, or else by its class or its nearest base class."""
    if name is None and len(endpoints) > 1:
        homes = (n for base in cls.__mro__ for n, each in endpoints.items() if base in each.types)
        name = next(homes, None)
    return choose_endpoint(endpoints, name)


def final_endpoint(endpoints: Mapping[str, Endpoint], name: str) -> Endpoint:
    """The one whose readers get what is sent to `name`, and whose format it is written in."""
    return endpoints[endpoints[name].forward_to or name]


def require_replies(endpoints: Mapping[str, Endpoint], name: str) -> None:
    if endpoints[name].forward_to is not None:
        raise ConfigurationError(f"no reply comes back through an outbox, and {name!r} is one")
    if not endpoints[name].keeps_state:
        raise no_state("ask", f"that of the endpoint {name!r}")
