"""Reading a handler's route from its signature."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from ..actors.errors import ConfigurationError
from ..messenger.serializer import require_message_class


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def message_class(function: Callable[..., Any]) -> type:
    """The class that the function's one parameter is annotated with."""
    name = name_of(function)
    example = f"async def {name}(order: OrderPlaced) -> None"
    if not inspect.iscoroutinefunction(function):
        raise ConfigurationError(f"the handler {name} must be an async function: {example}")
    parameters = list(inspect.signature(function).parameters.values())
    required = [p for p in parameters[1:] if p.default is p.empty]
    if not parameters or required or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise ConfigurationError(f"the handler {name} must take one message: {example}")
    first = parameters[0]
    if first.annotation is first.empty:
        raise ConfigurationError(
            f"the handler {name} must say which messages it takes, by annotating "
            f"{first.name!r}: {example}"
        )
    try:
        cls: type = typing.get_type_hints(function)[first.name]
        require_message_class(cls)
    except (NameError, ConfigurationError) as error:
        raise ConfigurationError(f"the annotation of the handler {name}: {error}") from None
    return cls
