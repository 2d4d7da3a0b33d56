"""Reading a message back before it is sent, to find what would change on the way."""

import re
import sys
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from functools import lru_cache
from types import GenericAlias, SimpleNamespace
from typing import Any, ClassVar, TypeVar, get_args, get_origin, get_type_hints

import attrs
import msgspec

from .._util.errors import ConfigurationError
from .comparison import (
    Field,
    changed_to,
    fields_of,
    first_change,
    first_non_finite,
    written_annotations,
)
from .decoder import UNREADABLE, Decoder, problem_in
from .models import field_types, is_model, is_secret


def require_lossless(annotation: Any, seen: set[type]) -> None:
    """msgspec leaves the private fields of an attrs class out, which would lose their values."""
    for part in get_args(annotation):
        require_lossless(part, seen)
    cls = get_origin(annotation) or annotation
    if not isinstance(cls, type) or cls in seen:
        return
    seen.add(cls)
    if is_secret(cls):
        raise ConfigurationError(
            f"a {cls.__name__} would be sent as asterisks; a message needs a plain field for it"
        )
    for field in attrs.fields(cls) if attrs.has(cls) else ():
        if field.name.startswith("_"):
            raise ConfigurationError(
                f"{cls.__name__}.{field.name} would be left out of the JSON; "
                "name the field without the leading underscore"
            )
    with suppress(NameError):  # a class that is only sent may name types that are not imported
        for hint in field_types(cls) if is_model(cls) else get_type_hints(cls).values():
            if get_origin(hint) is not ClassVar:
                require_lossless(hint, seen)


def change_in(value: Any, body: bytes, decoder: Decoder, *, loose: bool = False) -> str | None:
    """Where and how `value` differs from `body` as `decoder` reads it; or `None`."""
    try:
        try:
            arrived = decoder.decode(body)
        except UNREADABLE:
            arrived = decoder.decode_dialect(body)
    except RecursionError:
        raise
    except Exception as error:  # the class's own validators may raise anything
        return first_non_finite(value) or f" could not be read back: {problem_in(error)}"
    return first_change(value, arrived, any_collection=loose)


def change_in_fields(message: Any) -> str | None:
    """The same, one field at a time, for a class that cannot be decoded here as a whole.

    It may be generic, or name types that only a type checker imports.
    """
    cls: Any = type(message)
    for field, annotation, decoder in _decoders(cls):
        value = getattr(message, field.name, None)
        if decoder is not None and value is not msgspec.UNSET:
            change = change_in(
                value, msgspec.json.encode(value), decoder, loose=field.any_collection
            )
        else:
            names = set(re.findall(r"\w+", str(field.annotation)))
            change = _change_of_shape(value, field, annotation) or _change_by_names(value, names)
        if change:
            return f".{field.name}{change}"
    return None


def _change_of_shape(value: Any, field: Field, annotation: Any) -> str | None:
    """A `list[T]` is a list and a `dict[int, T]` has such keys, whatever the `T`."""
    origin = get_origin(annotation)
    if not (isinstance(origin, type) and issubclass(origin, Collection)):
        return None
    if not isinstance(value, Collection if field.any_collection else origin):
        return changed_to(value, origin.__name__)
    if isinstance(value, Mapping) and not _is_open(key := get_args(annotation)[0]):
        keys = dict.fromkeys(value)
        return change_in(keys, msgspec.json.encode(keys), Decoder(GenericAlias(dict, (key, None))))
    return None


def _change_by_names(value: Any, declared: Set[str]) -> str | None:
    """All that is known of the value's type is the words in its annotation."""
    kind: Any = type(value)
    if fields_of(kind) is not None:
        named = [each for each in kind.__mro__[:-1] if each.__name__ in declared]
        if named and named[0] is not kind:
            return changed_to(value, named[0].__name__)
        return change_in_fields(value)
    if not isinstance(value, Mapping | list | tuple | Set):
        return first_non_finite(value)
    for place, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if change := _change_by_names(item, declared):
            return f"[{place!r:.100}]{change}"
    return None


@lru_cache(maxsize=1000)
def _decoders(cls: Any) -> list[tuple[Field, Any, Decoder | None]]:
    """Each field, with its annotation and a decoder for it as far as those can be had."""
    require_lossless(cls, set())
    found = []
    for field in fields_of(cls) or ():
        annotation = decoder = None
        with suppress(NameError, AttributeError, TypeError, ConfigurationError):
            annotation = _evaluate(cls, field)
            decoder = None if _is_open(annotation) else Decoder(annotation)
        found.append((field, annotation, decoder))
    return found


def _evaluate(cls: Any, field: Field) -> Any:
    holder = SimpleNamespace(__annotations__={"it": field.annotation or Any})
    owner = next((each for each in cls.__mro__ if field.name in written_annotations(each)), cls)
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    return get_type_hints(holder, names, include_extras=True)["it"]


def _is_open(annotation: Any) -> bool:
    parameters = getattr(annotation, "__parameters__", ())
    return bool(parameters) or isinstance(annotation, TypeVar)
