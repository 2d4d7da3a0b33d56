"""Messages to bytes and back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from .._util.errors import ConfigurationError, describe
from .comparison import first_unwritable
from .decoder import UNREADABLE, Decoder, problem_in
from .envelope import Tombstone
from .errors import MessageError, UnknownTypeError
from .formats import GZIP_MAGIC, PackedError, refuse_envelope, refuse_known_format
from .models import (
    encode_model,
    generic_of,
    is_model,
    require_round_trip,
)
from .read_back import change_in, change_in_fields, require_lossless
from .symfony import refuse_php_format
from .type_names import (
    class_of,
    foreign_type_name,
    match_foreign_name,
    require_message_class,
    type_name,
    type_names,
)


class Serializer(Protocol):
    """A wire format."""

    def encode(self, message: Any) -> tuple[bytes, Mapping[str, str]]:
        """The body and the headers for `message`."""

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Any:
        """The message. `UnknownTypeError` makes it unroutable; any other error parks it."""


class JsonSerializer:
    """A JSON body with a `type` header.

    It decodes only `types`: nothing named on the wire is ever imported. A message that names no
    type is read as `default`, which is the only type when there is just one. It encodes only a
    message that would arrive as it was sent.
    """

    def __init__(self, *types: type, default: type | None = None) -> None:
        #: The classes that it decodes, by their names on the wire.
        self.types: dict[str, type] = {}
        self._decoders: dict[Any, Decoder] = {}  # by names and aliases
        self._writers: dict[type, tuple[Mapping[str, str], Decoder | None]] = {}
        for annotation in (*types, *([default] if default else [])):
            if annotation is not Tombstone:  # it has no body to decode
                self._add(annotation)
        self._default = None if default is None else self._decoders[type_name(class_of(default))]
        only = [self._decoders[name] for name in self.types] if len(self.types) == 1 else [None]
        self._unnamed = self._default or only[0]

    def encode(self, message: Any) -> tuple[bytes, Mapping[str, str]]:
        cls = type(message)
        headers, decoder = self._writers.get(cls) or self._add_writer(cls)
        try:
            body = encode_model(message) if is_model(cls) else msgspec.json.encode(message)
            change = change_in(message, body, decoder) if decoder else change_in_fields(message)
        except RecursionError as error:
            raise MessageError(f"cannot encode {cls.__name__}: {describe(error)}") from error
        except (TypeError, ValueError, msgspec.EncodeError) as error:
            where = cls.__name__
            with suppress(RecursionError):
                where += first_unwritable(message)
            raise MessageError(f"cannot encode {where}: {describe(error)}") from error
        if change is not None:
            raise MessageError(f"cannot send this message: {cls.__name__}{change}")
        return body, headers

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Any:
        try:
            decoder = self._decoders[headers["type"]]
        except (KeyError, TypeError):
            decoder = self._find_decoder(body, headers)
        try:
            return decoder.decode(body)
        except UNREADABLE as error:
            problem = problem_in(error) if body else "the body is empty"
        except RecursionError:
            raise MessageError("the JSON is nested too deeply") from None

        if body.startswith(GZIP_MAGIC):
            raise PackedError("the body is compressed with gzip")
        try:
            return decoder.decode_dialect(body)
        except (*UNREADABLE, RecursionError) as error:
            refuse_known_format(body, headers)
            if isinstance(error, msgspec.ValidationError) or hasattr(error, "errors"):
                problem = problem_in(error)  # the first may have been one that we can read past
        raise MessageError(f"not a valid {type_name(decoder.cls)}: {problem}")

    def _find_decoder(self, body: bytes, headers: Mapping[str, Any]) -> Decoder:
        """For a message whose `type` header is missing, or names nothing that we know."""
        if (name := headers.get("type")) is not None:
            decoder = self._parametrised(name)
        elif (name := foreign_type_name(headers)) is None:
            decoder = self._unnamed
        else:
            found = {self._decoders[each] for each in match_foreign_name(name, self._decoders)}
            decoder = found.pop() if len(found) == 1 else self._default
        if decoder is not None:
            refuse_envelope(body, decoder.field_names)
            return decoder
        refuse_php_format(body)
        problem = "no type header" if name is None else f"unknown type {name!r:.200}"
        raise UnknownTypeError(f"{problem}; the known types are: {', '.join(self.types) or 'none'}")

    def _parametrised(self, name: object) -> Decoder | None:
        """Pydantic calls a generic model `Box` unless its sender wrote `Box[Item]`."""
        generics = {each: generic_of(each.cls) for each in self._decoders.values()}
        found = [each for each, cls in generics.items() if cls and name in type_names(cls)]
        return found[0] if len(found) == 1 else None

    def _add(self, annotation: Any) -> None:
        require_message_class(annotation)
        require_lossless(annotation, set())
        cls = class_of(annotation)
        if (first := self._decoders.get(type_name(cls))) and first.cls is cls:
            if annotation not in (cls, known := first.annotation):
                raise ConfigurationError(
                    f"{known} and {annotation} have one name on the wire, so they cannot be told "
                    "apart; make a subclass of each"
                )
            return
        decoder = Decoder(annotation)
        for name in type_names(cls):
            if (other := self._decoders.setdefault(name, decoder).cls) is not cls:
                raise ConfigurationError(
                    f"{other.__module__}.{other.__qualname__} and "
                    f"{cls.__module__}.{cls.__qualname__} are both named {name!r}; "
                    "rename one with @message_type"
                )
        self.types[type_name(cls)] = cls

    def _add_writer(self, cls: type) -> tuple[Mapping[str, str], Decoder | None]:
        """Its decoder checks each message. A class that is only sent may not have one here."""
        require_message_class(cls)
        parts: set[type] = set()
        require_lossless(cls, parts)
        for model in filter(is_model, parts):
            require_round_trip(model)
        name, decoder = type_name(cls), None
        if self.types.get(name) is cls:
            decoder = self._decoders[name]
        elif is_model(cls):
            decoder = self._parametrised(name) or Decoder(cls)
        elif not getattr(cls, "__parameters__", ()):  # only its handler knows those
            with suppress(ConfigurationError):
                decoder = Decoder(cls)
        self._writers[cls] = ({"type": name}, decoder)
        return self._writers[cls]
