"""Reading a handler's route from its signature."""

import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import attrs

from .._util.errors import ConfigurationError
from ..messenger.type_names import class_of, require_message_class
from .context import HandlerContext

_EMPTY = inspect.Parameter.empty
#: A batch is a list, which is each of these.
_BATCHES = (list, MutableSequence, Sequence, Collection, Iterable)


def name_of(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def module_of(function: Callable[..., Any]) -> str:
    """The name by which it is imported, also when it runs as a script."""
    name = str((function.func if isinstance(function, partial) else function).__module__)
    if name != "__main__":
        return name
    script = sys.modules[name]
    return script.__spec__.name if script.__spec__ else Path(getattr(script, "__file__", name)).stem


def returned_class(function: Callable[..., Any]) -> type:
    """The first that its annotation names, or else `object`."""
    with suppress(NameError, AttributeError, TypeError):
        for each in _members(_evaluate(function, _signature(function).return_annotation)):
            if isinstance(cls := class_of(each), type):
                return cls
    return object


@attrs.frozen
class Signature:
    #: Message classes. A generic one comes with its arguments, as in `Box[Item]`.
    types: tuple[Any, ...]
    takes_batch: bool
    #: The parameter that takes the `HandlerContext`.
    context: inspect.Parameter | None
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
            first, context = _parameters(function)
            wanted = list(_members(_message_annotation(function, first)))
            takes_batch = len(wanted) == 1 and get_origin(wanted[0]) in _BATCHES
            if takes_batch:
                wanted = [each for item in get_args(wanted[0]) for each in _members(item)]
            if any(get_origin(each) in (*_BATCHES, tuple, set) for each in wanted):
                raise ConfigurationError("a batch is one list, such as list[A] or list[A | B]")
            for each in wanted or [first.annotation]:
                require_message_class(each)
        except ConfigurationError as error:
            raise ConfigurationError(f"the handler {name}: {error}. Like so: {example}") from None
        is_async = any(map(inspect.iscoroutinefunction, forms))
        return cls(tuple(dict.fromkeys(wanted)), takes_batch, context, is_async)

    def bind(self, function: Callable[..., Any], message: Any, ctx: object) -> Callable[[], Any]:
        if self.context is None:
            return partial(function, message)
        if self.context.kind is inspect.Parameter.KEYWORD_ONLY:
            return partial(function, message, **{self.context.name: ctx})
        return partial(function, message, ctx)


def _parameters(function: Callable[..., Any]) -> tuple[inspect.Parameter, inspect.Parameter | None]:
    """The one for the message, and the one for the context."""
    signature = _signature(function)
    parameters = list(signature.parameters.values())
    context = None
    for number, each in enumerate(parameters[1:]):
        is_single = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_single and _is_for_context(function, each):
            # One that has other parameters before it is passed by name.
            context = each.replace(kind=each.KEYWORD_ONLY) if number else each
            break
    with suppress(TypeError):
        Signature((), False, context, False).bind(signature.bind, None, None)()
        if parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            return parameters[0], context
    raise ConfigurationError("it must take one message, and may take a HandlerContext")


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """No annotation is evaluated here, since most may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _is_for_context(function: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    is_required = parameter.default is _EMPTY
    try:
        members = list(_members(_evaluate(function, parameter.annotation)))
    except (NameError, AttributeError, TypeError):
        is_named = re.search(r"\bHandlerContext\b", str(parameter.annotation))
        return is_required or bool(is_named) or parameter.name in ("ctx", "context")
    if members in ([_EMPTY], [Any], [object]):
        return is_required
    return any((get_origin(each) or each) is HandlerContext for each in members)


def _message_annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is _EMPTY:
        raise ConfigurationError(f"say which messages it takes by annotating {parameter.name!r}")
    try:
        return _evaluate(function, parameter.annotation)
    except (NameError, AttributeError) as error:
        raise ConfigurationError(
            f"{error}. The message's annotation is needed to decode it, so define or import its "
            "names at the top of the module, and not under TYPE_CHECKING"
        ) from None


def _evaluate(function: Callable[..., Any], annotation: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    own = {each.__name__: each for each in getattr(function, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return get_type_hints(holder, getattr(function, "__globals__", {}), own)["it"]


def _members(annotation: Any) -> Iterator[Any]:
    """The types that it stands for, through unions, aliases and the like. `None` is left out."""
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        parts = get_args(annotation)
    elif origin is Annotated:
        parts = get_args(annotation)[:1]
    elif isinstance(annotation, TypeVar):
        parts = annotation.__constraints__ or (annotation.__bound__ or Any,)
    elif type(annotation).__name__ == "TypeAliasType":
        parts = (annotation.__value__,)
    elif type(origin).__name__ == "TypeAliasType":
        parts = (annotation.__value__[get_args(annotation)],)
    elif hasattr(annotation, "__supertype__"):  # a NewType
        parts = (annotation.__supertype__,)
    else:
        yield from [] if annotation is types.NoneType else [annotation]
        return
    for part in parts:
        yield from _members(part)
