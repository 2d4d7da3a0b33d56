"""How `stats` and `peek` say that they have not read the whole queue."""

from collections.abc import Awaitable
from typing import TypeVar

from ...messenger.scans import PartialResultError

T = TypeVar("T")


async def as_far_as_it_gets(call: Awaitable[T]) -> tuple[T, PartialResultError | None]:
    try:
        return await call, None
    except PartialResultError as cut:
        return cut.found, cut


def extent(cut: PartialResultError) -> dict[str, int]:
    return {"read": cut.read, "unread": cut.unread}


def in_words(cut: PartialResultError) -> str:
    return f"only {cut.read} of {cut.read + cut.unread} messages were read; --full reads the rest"
