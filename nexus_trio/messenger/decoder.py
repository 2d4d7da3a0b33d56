"""Reading JSON as one declared type."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from .._util.errors import ConfigurationError, describe
from . import dialects
from .models import field_names, is_model, model_problems
from .type_names import class_of

UNREADABLE = (msgspec.DecodeError, ValueError)  # pydantic's error, and Unicode's, are the latter


class Decoder:
    def __init__(self, annotation: Any, dec_hook: Callable[[Any, Any], Any] | None = None) -> None:
        self.annotation = annotation
        self.cls = cls = class_of(annotation)
        self.decode: Callable[[bytes], Any]
        try:
            self.decode = (
                cls.model_validate_json
                if is_model(cls)
                else msgspec.json.Decoder(annotation, dec_hook=dec_hook).decode
            )
        except (TypeError, NameError) as error:
            raise ConfigurationError(
                f"{getattr(cls, '__name__', cls)} cannot be read from JSON: {error}"
            ) from None

    @cached_property
    def field_names(self) -> set[str]:
        """As they are on the wire."""
        if is_model(self.cls):
            return field_names(self.cls)
        info: Any = msgspec.inspect.type_info(self.annotation)
        return {field.encode_name for field in info.fields}

    def decode_dialect(self, body: bytes) -> Any:
        """The slow way, for a body that `decode` has refused."""
        body = dialects.in_utf8(body)
        if not is_model(self.cls):
            return self.decode(dialects.fitted(body, self.annotation))
        try:
            return self.decode(body)
        except ValueError as error:
            invalid: Any = error
            return self.decode(dialects.fitted_to_problems(body, invalid.errors()))


def problem_in(error: Exception) -> str:
    if isinstance(error, msgspec.DecodeError | UnicodeError):
        return str(error)
    return model_problems(error) if hasattr(error, "errors") else describe(error)
