"""Pydantic models as messages. They are known by their methods, so pydantic is never imported."""

from collections.abc import Callable
from typing import Any

from .errors import MessageError


def is_model(cls: type) -> bool:
    return hasattr(cls, "model_validate_json")


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def encode_model(model: Any) -> bytes:
    text: str = model.model_dump_json(by_alias=True, round_trip=True)
    return text.encode()


def model_decoder(cls: Any) -> Callable[[bytes], Any]:
    def decode(body: bytes) -> Any:
        try:
            return cls.model_validate_json(body)
        except ValueError as error:
            invalid: Any = error  # a ValidationError, whose own text runs over many lines
            problems = "; ".join(
                f"{each['msg']} - at `{'.'.join(['$', *map(str, each['loc'])])}`"
                for each in invalid.errors()[:5]
            )
            raise MessageError(f"not a valid {cls.__name__}: {problems}") from None

    return decode
