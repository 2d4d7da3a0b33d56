"""What is sent is what arrives: comparing a message with its own decoded copy."""

import dataclasses
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from datetime import datetime
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import attrs
import msgspec
from typing_extensions import Format, get_annotations

from .models import generic_of, is_model, private_names
from .type_names import is_message_class

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCES = (list, tuple)
_ANY_COLLECTION = re.compile(r"Sequence|Collection|Iterable|AbstractSet|abc\.(Mutable)?Set")


def first_change(sent: Any, arrived: Any, *, any_collection: bool = False) -> str | None:
    """Where and how the two differ, such as ``.items[0] holds …``; or `None`.

    The classes' own `==` may leave fields out, so every field is looked at. With `any_collection`,
    the field asks for no particular collection, so a tuple may arrive as a list.
    """
    kind: Any = type(sent)
    if kind not in _SCALARS and (fields := fields_of(kind)) is not None:
        if type(arrived) is not kind and generic_of(type(arrived)) is not kind:
            return _changed(sent, arrived)
        for name, _, loose in fields:
            one, other = getattr(sent, name, None), getattr(arrived, name, None)
            if type(one) in _SCALARS and one == other:
                continue
            if isinstance(one, Enum) and getattr(kind, "model_config", {}).get("use_enum_values"):
                one = one.value  # pydantic leaves a default as it is
            change = first_change(one, other, any_collection=loose)
            if change and not (name in private_names(type(sent)) and _are_tools(one, other)):
                return f".{name}{change}"
        return None
    if (pairs := _pairs(sent, arrived, any_collection)) is None:
        return None if _are_equal(sent, arrived) else _changed(sent, arrived)
    for place, one, other in pairs:
        if type(one) in _SCALARS and one == other:
            continue
        if change := first_change(one, other, any_collection=any_collection):
            return f"[{place!r:.100}]{change}"
    return None


def first_non_finite(message: Any) -> str | None:
    """The place of a NaN or an infinity, which JSON writes as `null`."""
    for place, value in _leaves(message):
        if isinstance(value, float) and not math.isfinite(value):
            return f"{place} holds {value}, which JSON cannot carry"
    return None


def first_unwritable(message: Any) -> str:
    """The place of a value that JSON has no form for, or else nothing. No library's error says."""
    writers: Iterable[tuple[str, Callable[[], object]]]
    if is_model(cls := type(message)):
        dump = partial(message.model_dump_json, warnings=False)
        writers = ((f".{name}", partial(dump, include={name})) for name in cls.model_fields)
    else:
        writers = ((at, partial(msgspec.json.encode, value)) for at, value in _leaves(message))
    for place, write in writers:
        try:
            write()
        except (TypeError, ValueError):
            return place
    return ""


def _leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    kind: Any = type(value)
    if (fields := fields_of(kind)) is not None:
        for name, _, _ in fields:
            yield from _leaves(getattr(value, name, None), f"{place}.{name}")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield place, {key: None}
            yield from _leaves(item, f"{place}[{key!r:.100}]")
    elif isinstance(value, list | tuple | Set):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{place}[{number}]")
    else:
        yield place, value


def _are_tools(sent: Any, arrived: Any) -> bool:
    """Such as two locks, which each copy of a model makes for itself. They have no value."""
    signs = {"__eq__", "__dict__", "__slots__"}
    has_value = any(signs & vars(each).keys() for each in type(sent).__mro__[:-1])
    return type(sent) is type(arrived) and not has_value


def _are_equal(sent: Any, arrived: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(arrived, datetime):
        # In the hour that a zone repeats, `==` is false against any other zone.
        same_kind = (sent.utcoffset() is None) == (arrived.utcoffset() is None)
        return same_kind and not sent - arrived
    return bool(sent == arrived or (sent != sent and arrived != arrived))


def _pairs(sent: Any, arrived: Any, any_collection: bool) -> Iterator[tuple[Any, Any, Any]] | None:
    """The items of two collections that are alike so far, side by side."""
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping):
        alike = sent.keys() == arrived.keys()
        return ((key, item, arrived[key]) for key, item in sent.items()) if alike else None
    if isinstance(sent, Set) and isinstance(arrived, Set) and sent != arrived:
        sent, arrived = sorted(sent, key=repr), sorted(arrived, key=repr)  # they may have no `==`
    for kind in _SEQUENCES:
        wanted = (*_SEQUENCES, set, frozenset) if any_collection else kind
        if isinstance(sent, wanted) and isinstance(arrived, kind) and len(sent) == len(arrived):
            return zip(range(len(sent)), sent, arrived, strict=True)
    return None


def _changed(sent: Any, arrived: Any) -> str:
    """It names no value, since errors end up in logs."""
    if isinstance(sent, float) and (found := first_non_finite(sent)):
        return found
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping):
        lost = [key for key in sent if key not in arrived] or list(arrived.keys() - sent.keys())
        return f" would not arrive with the same keys, such as {lost[0]!r:.100}"
    if type(sent) is type(arrived):
        return f" holds a {type(sent).__name__} that would arrive with another value"
    return changed_to(sent, "None" if arrived is None else type(arrived).__name__)


def changed_to(sent: Any, other: str) -> str:
    name = type(sent).__name__
    return f" holds a {name}, which would arrive as {other}; see how the field is declared"


class Field(NamedTuple):
    name: str
    #: As it was written, so it may be text.
    annotation: Any
    #: It asks for no particular collection.
    any_collection: bool


@lru_cache(maxsize=1000)
def fields_of(cls: Any) -> tuple[Field, ...] | None:
    """`None` for a class that cannot be a message."""
    if not is_message_class(cls):
        return None
    if is_model(cls):
        declared = {name: field.annotation for name, field in cls.model_fields.items()}
        declared |= dict.fromkeys(["__pydantic_extra__", *private_names(cls)])
    elif issubclass(cls, msgspec.Struct):  # its own `fields` fails on a name that is not imported
        written = ChainMap(*map(written_annotations, cls.__mro__))
        declared = {name: written[name] for name in cls.__struct_fields__}
    else:
        fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
        declared = {field.name: field.type for field in fields}
    return tuple(
        Field(name, annotation, bool(_ANY_COLLECTION.search(str(annotation))))
        for name, annotation in declared.items()
    )


def written_annotations(cls: type) -> dict[str, Any]:
    """Those in its own body. A name that only a type checker imports is no error."""
    return get_annotations(cls, format=Format.FORWARDREF)
