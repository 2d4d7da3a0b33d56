"""Whatever a type checker accepts works, or is refused for the true reason."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Generic, NewType, Optional, TypeVar

import pytest
from typing_extensions import TypeAliasType

import nexus_trio
from nexus_trio import ConfigurationError, HandlerContext, Worker
from tests.support.messages import Order, Refund
from tests.support.workers import drain, left, send

if TYPE_CHECKING:
    import sqlite3
    from sqlite3 import Connection

    from nexus_trio import HandlerContext as Context
    from tests.support.bank import Deposit

T = TypeVar("T")
Either = TypeVar("Either", Order, Refund)
Bounded = TypeVar("Bounded", bound=Order)
Alias = TypeAliasType("Alias", Order | Refund)
Many = TypeAliasType("Many", list[T], type_params=(T,))
Urgent = NewType("Urgent", Order)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


# fmt: off
async def hidden_state(m: Order, ctx: HandlerContext[Connection]): return m, ctx
async def hidden_module(m: Order, ctx: nexus_trio.HandlerContext[sqlite3.Connection]): return m, ctx
async def hidden_context(m: Order, ctx: Context): return m, ctx
async def hidden_others(m: Order, ctx: Any, x: Connection | None = None) -> Context: return m, ctx
async def optional_context(m: Order, ctx: HandlerContext | None = None): return m, ctx
async def optional_hidden(m: Order, ctx: Optional[HandlerContext[Connection]] = None): return m, ctx  # noqa: UP045
async def optional_alias(m: Order, ctx: Context | None = None): return m, ctx
async def by_name(m: Order, *, ctx: HandlerContext): return m, ctx
async def third(m: Order, debug: bool = False, ctx: HandlerContext | None = None): return m, ctx
async def annotated(m: Annotated[Order, "x"], ctx: Annotated[HandlerContext, "y"]): return m, ctx
async def optional(m: Order | None, ctx): return m, ctx
async def quoted(m: list["Order"], ctx): return m[0], ctx  # noqa: UP037
async def sequence(m: Sequence[Annotated[Order, "x"] | Refund], ctx): return m[0], ctx
async def alias(m: Alias, ctx): return m, ctx
async def generic_alias(m: Many[Order], ctx): return m[0], ctx
async def new_type(m: Urgent, ctx): return m, ctx
async def constrained(m: Either, ctx): return m, ctx
async def bounded(m: Bounded, ctx): return m, ctx
async def generic(m: Box[Order], ctx): return m.item, ctx
async def hidden_message(m: Deposit): ...
async def two_boxes(m: Box[Order] | Box[Refund]): ...
async def two_lists(m: list[Order] | list[Refund]): ...
async def any_message(m: Any): ...
# fmt: on


@pytest.mark.parametrize(
    "function",
    [
        hidden_state, hidden_module, hidden_context, hidden_others, optional_context,
        optional_hidden, optional_alias, by_name, third, annotated, optional, quoted, sequence,
        alias, generic_alias, new_type, constrained, bounded, generic,
    ],
)  # fmt: skip
async def test_the_handler_gets_its_message_and_its_context(autojump_clock, function):
    worker, seen = Worker("memory://"), []

    @worker.handler
    @functools.wraps(function)
    async def spy(*arguments, **by_name):
        seen.append(await function(*arguments, **by_name))

    await send(worker, [Box(Order(1)) if function is generic else Order(1)])
    await drain(worker)
    [(message, ctx)] = seen
    assert (message, type(ctx), await left(worker)) == (Order(1), HandlerContext, {})


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (hidden_message, "'Deposit' is not defined.*TYPE_CHECKING"),
        (any_message, "Any cannot be"),
        (two_boxes, "cannot be told apart"),
        (two_lists, r"list\[A \| B\]"),
    ],
)
def test_a_message_that_cannot_be_decoded_is_refused_for_that_reason(function, reason):
    with pytest.raises(ConfigurationError, match=reason):
        Worker("memory://").handler(function)
