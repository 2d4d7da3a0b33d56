"""attrs validators for settings, so that a wrong one is named where it is written."""

from collections.abc import Callable
from typing import Any

import attrs

from .errors import ConfigurationError

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]


def require(name: str, value: object, *, at_least: float = 0, whole: bool = False) -> None:
    """Raise unless `value` is a number of `at_least` or more."""
    if not _is_number(value, whole) or not value >= at_least:  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise ConfigurationError(f"{name} must be {kind} of {at_least:g} or more, not {value!r}")


def require_positive(name: str, value: object) -> None:
    """Raise unless `value` is a number above zero."""
    if not _is_number(value, whole=False) or not value > 0:  # type: ignore[operator]
        raise ConfigurationError(f"{name} must be a number above 0, not {value!r}")


def require_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be a {kind.__name__}(...), not {value!r}")


def at_least(minimum: float, *, whole: bool = False, or_none: bool = False) -> Validator:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not None or not or_none:
            require(field.name, value, at_least=minimum, whole=whole)

    return check


def positive(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    require_positive(field.name, value)


def _is_number(value: object, whole: bool) -> bool:
    return isinstance(value, int if whole else int | float) and not isinstance(value, bool)
