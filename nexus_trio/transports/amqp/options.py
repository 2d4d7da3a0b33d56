"""Symfony's nested options, such as `queues[orders][binding_keys][0]`, and their converters."""

import re
from collections.abc import Mapping
from typing import Any

from ..._util.errors import ConfigurationError
from ..dsn import Converter, parse_bool, parse_whole

# The constants of PHP's AMQP extension.
DURABLE, PASSIVE, EXCLUSIVE, AUTO_DELETE, INTERNAL = 2, 4, 8, 16, 32

NO_STREAMS = (
    "a stream keeps no record of which messages were handled, so use a classic or a quorum queue"
)

_NESTED = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])+)")
_INTEGERS = {
    "x-consumer-disconnected-timeout", "x-delayed-retry-max", "x-delayed-retry-min",
    "x-consumer-timeout", "x-delay", "x-delivery-limit", "x-expires", "x-max-length",
    "x-max-length-bytes", "x-max-priority", "x-message-ttl", "x-quorum-initial-group-size",
}  # fmt: skip


def nest(query: Mapping[str, Any]) -> dict[str, Any]:
    """Read brackets as PHP does. Values that are mappings already are merged in."""
    tree: dict[str, Any] = {}
    for name, value in query.items():
        if match := _NESTED.fullmatch(name):
            name = match[1]
            for step in reversed(match[2][1:-1].split("][")):
                value = {step: value}
        _merge(tree, name, value)
    return tree


def _merge(tree: dict[str, Any], name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        tree[name] = value
        return
    branch = tree[name] = tree.get(name) or {}
    if not isinstance(branch, dict):
        raise ConfigurationError("the DSN gives an option both with brackets and without")
    for inner, item in value.items():
        _merge(branch, str(inner), item)


def table(value: object) -> dict[str, Any]:
    if value and not isinstance(value, Mapping):
        raise ValueError("expected names in brackets, as in option[name]=value")
    return dict(value) if isinstance(value, Mapping) else {}


def group(**known: Converter) -> Converter:
    def parse(value: object) -> dict[str, Any]:
        if unknown := table(value).keys() - known.keys():
            raise ValueError(f"it has no {min(unknown)!r}; the known ones are: {', '.join(known)}")
        return {name: known[name](item) for name, item in table(value).items()}

    return parse


def named(each: Converter) -> Converter:
    return lambda value: {entity(name): each(item) for name, item in table(value).items()}


def entity(name: object) -> str:
    """The name of a queue or an exchange, short enough for the names that are made from it."""
    # The broker drops line breaks from a name in some of its methods, and not in others.
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError("a name may hold only printable characters")
    if len(name.encode()) > 200:
        raise ValueError("a name may have 200 bytes at most")
    return name


def listed(each: Converter) -> Converter:
    """A list, which in a DSN has numbers or names in brackets."""
    return lambda value: [
        each(item) for item in (value if isinstance(value, list | tuple) else table(value).values())
    ]


def texts(value: Any) -> list[str]:
    items = value.values() if isinstance(value, Mapping) else value
    return [str(value)] if isinstance(value, str | int) else [str(item) for item in items]


def names(value: Any) -> list[str]:
    return [name.strip() for text in texts(value) for name in text.split(",")]


def arguments(value: object) -> dict[str, Any]:
    """A DSN holds only text, and the broker wants these as what they are."""
    found = table(value)
    for name in found.keys() & _INTEGERS:
        found[name] = -1 if str(found[name]) == "-1" else parse_whole(found[name])
    if found.get("x-queue-type") == "stream":
        raise ValueError(NO_STREAMS)
    for name in found.keys() & {"x-single-active-consumer"}:
        found[name] = parse_bool(found[name])
    return found


def queue_flags(value: object) -> int:
    if parse_whole(value) & (EXCLUSIVE | AUTO_DELETE):
        raise ValueError(
            "an exclusive or auto-delete queue would vanish, with its messages, "
            "whenever the worker pauses its consumer"
        )
    return parse_whole(value)
