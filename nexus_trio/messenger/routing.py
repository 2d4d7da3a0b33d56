"""Which target gets a message."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import attrs

from .._util.errors import ConfigurationError
from ..actors.mailbox import EnqueueResult
from .envelope import Envelope
from .retry import RetryPolicy


@runtime_checkable
class BackpressureCapable(Protocol):
    """A target that can say no. Every `ActorRef` is one."""

    @property
    def path(self) -> str: ...

    def offer(self, message: Any, /) -> EnqueueResult: ...


@runtime_checkable
class Tellable(Protocol):
    """A target that makes the sender wait instead."""

    @property
    def path(self) -> str: ...

    async def tell(self, message: Any, /) -> None: ...


Target: TypeAlias = BackpressureCapable | Tellable


class MessageRouter(Protocol):
    def route(self, envelope: Envelope) -> Target | None:
        """The target for this message, or `None` if it is unroutable. An error parks it."""


def require_target(target: object) -> None:
    if not isinstance(target, BackpressureCapable | Tellable):
        raise ConfigurationError(
            f"{target!r} is no target: expected an ActorRef, "
            "or an object with `path` and either `offer` or `async tell`"
        )


@attrs.frozen
class Route:
    """Messages of `message_type`, and of its subclasses, go to `target`.

    Those for which `key` returns equal values, other than `None`, are handled one at a time and
    in order, also across routes. `retry` replaces the receiver's policy.
    """

    message_type: type = attrs.field(validator=attrs.validators.instance_of(type))
    target: Target = attrs.field(validator=lambda _, __, target: require_target(target))
    key: Callable[[Any], Hashable] | None = attrs.field(default=None, kw_only=True)
    retry: RetryPolicy | None = attrs.field(default=None, kw_only=True)


class MapMessageRouter:
    """Routes by the message's class. The route for its nearest base class wins."""

    def __init__(self, *routes: Route) -> None:
        self.routes = routes
        self._by_type: dict[type, Route] = {}
        for route in routes:
            if self._by_type.setdefault(route.message_type, route) is not route:
                raise ConfigurationError(f"there are two routes for {route.message_type.__name__}")

    @property
    def routes_by_class(self) -> bool:
        """False for a subclass with a `route` of its own, which may look at anything."""
        return type(self).route is MapMessageRouter.route

    def route(self, envelope: Envelope) -> Target | None:
        route = self.find(type(envelope.message))
        return None if route is None else route.target

    def find(self, message_type: type) -> Route | None:
        for cls in message_type.__mro__:
            if cls in self._by_type:
                return self._by_type[cls]
        return None
