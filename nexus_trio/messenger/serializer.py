"""Messages to bytes and back."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Protocol, TypeVar, get_args, get_origin, get_type_hints

import attrs
import msgspec

from .._util.errors import ConfigurationError, describe
from .envelope import Tombstone
from .errors import MessageError, UnknownTypeError
from .models import (
    encode_model,
    field_types,
    is_model,
    is_secret,
    model_decoder,
    require_round_trip,
)
from .symfony import refuse_php_format

T = TypeVar("T", bound=type)


class Serializer(Protocol):
    """A wire format."""

    def encode(self, message: Any) -> tuple[bytes, Mapping[str, str]]:
        """The body and the headers for `message`."""

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Any:
        """The message. `UnknownTypeError` makes it unroutable; any other error parks it."""


def message_type(name: str) -> Callable[[T], T]:
    r"""Set a class's name on the wire: ``@message_type("App\\Message\\OrderPlaced")``."""
    if not isinstance(name, str) or not name:
        raise ConfigurationError('message_type takes a name: @message_type("OrderPlaced")')

    def rename(cls: T) -> T:
        cls.__message_type__ = name  # type: ignore[attr-defined]
        return cls

    return rename


def type_name(cls: type) -> str:
    """A class's name on the wire. A subclass does not inherit it."""
    return str(vars(cls).get("__message_type__", cls.__name__))


def require_message_class(cls: object) -> None:
    if not isinstance(cls, type) or not (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, msgspec.Struct)
        or is_model(cls)
    ):
        raise ConfigurationError(
            f"{getattr(cls, '__name__', cls)} cannot be a message: "
            "expected an attrs class, a dataclass, a msgspec Struct or a pydantic model"
        )


def _require_lossless(annotation: Any, seen: set[type]) -> None:
    """msgspec leaves the private fields of an attrs class out, which would lose their values."""
    for part in get_args(annotation):
        _require_lossless(part, seen)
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
                _require_lossless(hint, seen)


class JsonSerializer:
    """A JSON body with a `type` header.

    It decodes only `types`: nothing named on the wire is ever imported. A message with no `type`
    is read as `default`, which is the only type when there is just one.
    """

    def __init__(self, *types: type, default: type | None = None) -> None:
        #: The classes that it decodes, by their names on the wire.
        self.types: dict[str, type] = {}
        self._decoders: dict[str | None, Callable[[bytes], Any]] = {}
        self._headers: dict[type, Mapping[str, str]] = {}
        for cls in (*types, *([default] if default else [])):
            if cls is not Tombstone:  # it has no body to decode
                self._add(cls)
        if default is None and len(self.types) == 1:
            (default,) = self.types.values()
        if default is not None:
            self._decoders[None] = self._decoders[type_name(default)]

    def encode(self, message: Any) -> tuple[bytes, Mapping[str, str]]:
        cls = type(message)
        if cls not in self._headers:
            require_message_class(cls)
            parts: set[type] = set()
            _require_lossless(cls, parts)
            if cls in self.types.values():  # one that is only sent may have another reader
                for model in filter(is_model, parts):
                    require_round_trip(model)
            self._headers[cls] = {"type": type_name(cls)}
        try:
            body = encode_model(message) if is_model(cls) else msgspec.json.encode(message)
            return body, self._headers[cls]
        except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
            raise MessageError(f"cannot encode {cls.__name__}: {describe(error)}") from error

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Any:
        name = headers.get("type")
        try:
            decode = self._decoders[name]
        except (KeyError, TypeError):
            refuse_php_format(body)
            problem = "no type header" if name is None else f"unknown type {name!r:.200}"
            known = ", ".join(self.types) or "none"
            raise UnknownTypeError(f"{problem}; the known types are: {known}") from None
        try:
            return decode(body)
        except RecursionError:
            raise MessageError("the JSON is nested too deeply") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            refuse_php_format(body)
            cause = error if body else "the body is empty"
            raise MessageError(f"not a valid {name or 'message'}: {cause}") from None

    def _add(self, cls: type) -> None:
        require_message_class(cls)
        _require_lossless(cls, set())
        name = type_name(cls)
        other = self.types.setdefault(name, cls)
        if other is not cls:
            raise ConfigurationError(
                f"{other.__module__}.{other.__qualname__} and {cls.__module__}.{cls.__qualname__} "
                f"are both named {name!r}; rename one with @message_type"
            )
        try:
            self._decoders[name] = (
                model_decoder(cls) if is_model(cls) else msgspec.json.Decoder(cls).decode
            )
        except (TypeError, NameError) as error:
            raise ConfigurationError(f"{cls.__name__} cannot be read from JSON: {error}") from None
