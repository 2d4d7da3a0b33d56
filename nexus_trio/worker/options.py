"""The options of `@worker.handler`."""

from collections.abc import Callable, Hashable
from typing import Any

import attrs
from attrs.validators import optional

from ..actors.checks import at_least, positive, require_instance
from ..actors.errors import ConfigurationError
from ..messenger.retry import RetryPolicy


@attrs.frozen(kw_only=True)
class HandlerOptions:
    concurrency: int = attrs.field(validator=at_least(1, whole=True))
    key: Callable[[Any], Hashable] | None
    timeout: float = attrs.field(validator=positive)
    retry: RetryPolicy | None
    rate_limit: float | None = attrs.field(validator=optional(positive))
    batch_size: int | None = attrs.field(validator=at_least(1, whole=True, or_none=True))
    batch_wait: float = attrs.field(validator=at_least(0))

    def __attrs_post_init__(self) -> None:
        require_instance("retry", self.retry or RetryPolicy(), RetryPolicy)
        if self.key is not None and not callable(self.key):
            raise ConfigurationError("key must be a function: key=lambda order: order.customer")
