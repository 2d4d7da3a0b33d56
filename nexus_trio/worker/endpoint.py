"""A queue that a worker uses."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Endpoint:
    """A DSN with `options` that cannot be written as text, such as an `SSLContext`."""

    dsn: str = attrs.field(repr=False)  # it may hold a password
    options: Mapping[str, Any] | None = attrs.field(default=None, repr=False, kw_only=True)
