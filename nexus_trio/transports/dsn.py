"""Reading a DSN. Its text is never shown, since it may hold a password."""

import math
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, Self
from urllib.parse import parse_qsl

import attrs

from .._util.errors import ConfigurationError
from .._util.logs import Logger

logger = Logger("nexus_trio.transports")

Converter = Callable[[Any], Any]

POSTGRESQL = ("postgresql", "postgres")

# Symfony leaves out the slashes where the hosts are options, as in `redis:?host[a]&host[b]`.
_SHAPE = re.compile(
    r"([A-Za-z][A-Za-z0-9+]*):(?://|(?=.*[?&]host\[))([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL
)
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
        if ":" in authority and "@" in path:  # or a piece of the password would pass for the host
            raise ConfigurationError("in a DSN's password or path, write / as %2F and @ as %40")
        # As in Symfony, a "+" in the query is a space. Kafka's logins are no options of Symfony's,
        # and generated passwords are full of them.
        query = re.sub(r"(?<![^&])sasl_[^&]*", lambda login: login[0].replace("+", "%2B"), query)
        if scheme.lower() in POSTGRESQL:  # to libpq, it is never a space
            query = query.replace("+", "%2B")
        pairs = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
        # PHP numbers the entries of a list written as `name[]=a&name[]=b`.
        pairs = [(re.sub(r"\[]$", f"[{n}]", name), value) for n, (name, value) in enumerate(pairs)]
        if len(dict(pairs)) < len(pairs):
            raise ConfigurationError("the DSN gives one of its options twice")
        return cls(scheme.lower(), authority, path, {**dict(pairs), **(options or {})})

    def options(self, **known: Converter) -> dict[str, Any]:
        """The options that were given, each passed through its converter."""
        # A password with a bare "?" in it spills into the query, as far as the "@" that ends it.
        spilled = ":" in self.authority and any("@" in f"{n}{v}" for n, v in self.query.items())
        values: dict[str, Any] = {}
        for name, value in self.query.items():
            if name not in known:
                # And one that is given as an option spills into the next at a bare "&".
                spilled |= any(re.search("auth|password", each) for each in list(values)[-1:])
                hidden = "of that name (in a password, write ? as %3F and & as %26)"
                shown = hidden if spilled else repr(name)
                raise ConfigurationError(
                    f"{self.scheme}:// has no option {shown}; "
                    f"the known ones are: {', '.join(sorted(known))}"
                )
            try:
                values[name] = known[name](value)
            except ValueError as error:
                cause = "" if spilled else f": {error}"
                raise ConfigurationError(f"the DSN option {name} is wrong{cause}") from None
        if idle := [name for name in values if known[name] is meaningless]:
            logger.info("These %s:// options have no effect here: %s", self.scheme, ", ".join(idle))
        return {name: value for name, value in values.items() if name not in idle}


def meaningless(value: object) -> None:
    """The converter for an option of Symfony's that can be ignored without changing the result."""


def refused(reason: str) -> Converter:
    """The converter for one that cannot."""

    def refuse(value: object) -> None:
        raise ValueError(reason)

    return refuse


def parse_name(text: object) -> str:
    # An empty name is most often a variable that was not set.
    if not isinstance(text, str) or not text or re.search("[\ud800-\udfff]", text):
        raise ValueError(f"expected a name in UTF-8, not {text!r}")
    return text


def parse_bool(text: object) -> bool:
    yes, no = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
    return parse_choice(*yes, *no)(str(text).lower()) in yes


def parse_choice(*choices: str) -> Callable[[object], str]:
    def parse(text: object) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")
        return str(text)

    return parse


def parse_whole(text: object, digits: int = 18) -> int:
    if not re.fullmatch(r"[0-9]+", str(text)) or len(str(text)) > digits:
        raise ValueError(f"expected a whole number, not {text!r}")
    return int(str(text))


def parse_size(text: object) -> int:
    """Bytes, from `1048576`, `128M`, `128mb`, `128MiB` or `1.5G`. Units are powers of 1024."""
    if match := _SIZE.fullmatch(str(text).strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if (size := int(Fraction(match[1]) * 1024**power)) > 0:
            return size
    raise ValueError(f"expected a size such as 512K, 128M or 1.5G, not {text!r}")


def parse_seconds(text: object) -> float:
    try:
        seconds = float(str(text))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"expected a number of seconds above 0, not {text!r}")
    return seconds
