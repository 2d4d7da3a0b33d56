"""The options of `@worker.handler`."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import attrs
from attrs.validators import optional

from .._util.checks import at_least, positive, require_instance
from .._util.errors import ConfigurationError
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
        if self.retry is not None:
            require_instance("retry", self.retry, RetryPolicy)
        # An async one would return a new coroutine for each message, and so order nothing.
        if inspect.iscoroutinefunction(self.key) or not (self.key is None or callable(self.key)):
            raise ConfigurationError(
                "key must be a plain function: key=lambda order: order.customer"
            )
