"""Which classes can be messages, what they are called on the wire, and where producers say so."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_origin

import attrs
import msgspec

from .._util.errors import ConfigurationError
from .models import is_model

T = TypeVar("T", bound=type)

#: The headers in which other producers name a type, as `_plain` spells them. The first one wins.
_FOREIGN_HEADERS = (
    "typeid",  # Spring's __TypeId__
    "nservicebusenclosedmessagetypes",
    "mtmessagetype",  # MassTransit
    "rbs2msgtype",  # Rebus
    "cetype",  # CloudEvents, on Kafka
    "cloudeventstype",  # and on AMQP
    "amqptype",  # AMQP's own property
    "jmstype",
    "messagetype",  # Wolverine, and with the next ones many a convention of one team
    "xmessagetype",
    "eventtype",
    "xeventtype",
    "type",
)
_RANKS = {name: rank for rank, name in enumerate(_FOREIGN_HEADERS)}
_MOST_PARTS = 6  # of a dotted name, that may be the type and not its namespace
_NOT_PLAIN = re.compile(r"[\W_]")


def message_type(name: str, *, aliases: Iterable[str] = ()) -> Callable[[T], T]:
    r"""Set a class's name on the wire: ``@message_type("App\\Message\\OrderPlaced")``.

    Messages that name one of the `aliases` are read as this class too.
    """
    names = (name, *([""] if isinstance(aliases, str) else aliases))
    if not all(isinstance(each, str) and each for each in names):
        raise ConfigurationError(
            'message_type takes a name, and a list of others: @message_type("New", aliases=["Old"])'
        )

    def rename(cls: T) -> T:
        cls.__message_names__ = names  # type: ignore[attr-defined]
        return cls

    return rename


def type_names(cls: type) -> tuple[str, ...]:
    """A class's name on the wire, and then its aliases. A subclass does not inherit them."""
    names: tuple[str, ...] = vars(cls).get("__message_names__", (cls.__name__,))
    return names


def type_name(cls: type) -> str:
    return type_names(cls)[0]


def class_of(annotation: Any) -> Any:
    """`Box` for `Box[Item]`."""
    return get_origin(annotation) or annotation


def is_message_class(cls: object) -> bool:
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, msgspec.Struct)
        or is_model(cls)
    )


def require_message_class(annotation: object) -> None:
    if not is_message_class(cls := class_of(annotation)):
        raise ConfigurationError(
            f"{getattr(cls, '__name__', cls)} cannot be a message: "
            "expected an attrs class, a dataclass, a msgspec Struct or a pydantic model"
        )


def foreign_type_name(headers: Mapping[str, Any]) -> str | None:
    """What a message with no `type` header says that it is."""
    found = [
        (rank, value)
        for name, value in headers.items()
        if (rank := _RANKS.get(_plain(name))) is not None and value
    ]
    return str(min(found, key=lambda each: each[0])[1]) if found else None


def match_foreign_name(name: str, known: Iterable[str]) -> set[str]:
    """Those of the `known` names that it stands for.

    `OrderPlaced` may be `com.shop.OrderPlaced`, `Shop.OrderPlaced, Shop` or `shop.order.placed`.
    """
    first = re.split("[,;]", name)[0].strip()  # .NET adds the assembly, and the base types
    for spelling in (name, first):
        if spelling in known:
            return {spelling}
    parts = re.split(r"[.:/\\$+]", first)
    # In `user.created`, the last word alone would also match what another message is called.
    fewest = 1 if parts[-1][:1].isupper() and not parts[-1].isupper() else 2
    counts = (len(parts), *range(min(len(parts), _MOST_PARTS), fewest - 1, -1))
    for spelling in (_plain("".join(parts[-count:])) for count in counts):
        if found := {each for each in known if _plain(each) == spelling}:
            return found
    return set()


def _plain(name: str) -> str:
    return _NOT_PLAIN.sub("", name).lower()
