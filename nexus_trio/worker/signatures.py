"""Reading a handler's route from its signature."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any, Self, Union, get_args, get_origin

import attrs

from .._util.errors import ConfigurationError
from ..messenger.serializer import require_message_class
from .context import HandlerContext


def name_of(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


@attrs.frozen
class Signature:
    types: tuple[type, ...]
    takes_batch: bool
    takes_context: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        if not callable(function) or isinstance(function, type):
            raise ConfigurationError(
                "@worker.handler goes on a function, and takes its options by name; "
                "the function's first annotation says which messages it gets"
            )
        name = name_of(function)
        example = f"async def {name}(order: OrderPlaced, ctx: HandlerContext) -> None"
        forms = (function, type(function).__call__)
        if any(inspect.isasyncgenfunction(f) or inspect.isgeneratorfunction(f) for f in forms):
            raise ConfigurationError(f"the handler {name} must not `yield`: {example}")
        try:
            first, takes_context = _parameters(inspect.signature(function, eval_str=True))
            takes_batch = get_origin(first) is list and bool(get_args(first))
            classes = _members(get_args(first)[0] if takes_batch else first)
        except (NameError, ConfigurationError) as error:
            raise ConfigurationError(f"the handler {name}: {error}. Like so: {example}") from None
        return cls(
            classes, takes_batch, takes_context, any(map(inspect.iscoroutinefunction, forms))
        )


def _parameters(signature: inspect.Signature) -> tuple[Any, bool]:
    """The first parameter's annotation, and whether a context follows it."""
    parameters = list(signature.parameters.values())
    leading = [p for p in parameters[:2] if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    takes_context = len(leading) == 2 and (
        (get_origin(leading[1].annotation) or leading[1].annotation) is HandlerContext
        or leading[1].annotation is leading[1].default is inspect.Parameter.empty
    )
    try:
        signature.bind(*range(1 + takes_context))
    except TypeError:
        leading = []
    if not leading:
        raise ConfigurationError("it must take one message, and may take a HandlerContext")
    if leading[0].annotation is inspect.Parameter.empty:
        raise ConfigurationError(f"say which messages it takes by annotating {leading[0].name!r}")
    return leading[0].annotation, takes_context


def _members(annotation: Any) -> tuple[type, ...]:
    is_union = get_origin(annotation) in (Union, types.UnionType)
    classes = get_args(annotation) if is_union else (annotation,)
    for cls in classes:
        require_message_class(cls)
    return classes
