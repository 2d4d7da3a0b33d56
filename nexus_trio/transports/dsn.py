"""Reading a DSN. Its text is never shown, since it may hold a password."""

import math
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, Self
from urllib.parse import parse_qsl

import attrs

from ..actors.errors import ConfigurationError

Converter = Callable[[str], Any]

_SHAPE = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{1,30})?) ?(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


@attrs.frozen
class Dsn:
    """`scheme://authority/path?query`. The authority and the path are still percent-encoded."""

    scheme: str
    authority: str = attrs.field(repr=False)
    path: str = attrs.field(repr=False)
    query: Mapping[str, Any] = attrs.field(repr=False)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, Any] | None = None) -> Self:
        """`options` add to the DSN's own, and may be objects."""
        match = _SHAPE.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise ConfigurationError("a DSN must start with its scheme, as in sqlite:///queue.db")
        scheme, authority, path, query = match.groups("")
        pairs = parse_qsl(query, keep_blank_values=True)
        return cls(scheme.lower(), authority, path, {**dict(pairs), **(options or {})})

    def options(self, **known: Converter) -> dict[str, Any]:
        """The options that were given, each passed through its converter if it is text."""
        values = {}
        for name, value in self.query.items():
            if name not in known:
                raise ConfigurationError(
                    f"{self.scheme}:// has no option {name!r}; "
                    f"the known ones are: {', '.join(sorted(known))}"
                )
            try:
                plain = isinstance(value, str | int | float)
                values[name] = known[name](str(value)) if plain else value
            except ValueError as error:
                raise ConfigurationError(f"the DSN option {name} is wrong: {error}") from None
        return values


def parse_size(text: str) -> int:
    """Bytes, from `1048576`, `128M`, `128mb`, `128MiB` or `1.5G`. Units are powers of 1024."""
    if match := _SIZE.fullmatch(text.strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if (size := int(Fraction(match[1]) * 1024**power)) > 0:
            return size
    raise ValueError(f"expected a size such as 512K, 128M or 1.5G, not {text!r}")


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"expected a number of seconds above 0, not {text!r}")
    return seconds
