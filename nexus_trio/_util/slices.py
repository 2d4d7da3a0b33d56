"""Cutting a list into parts that are each small enough for one call."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def slices(
    items: Sequence[T], size_of: Callable[[T], int], max_size: int, max_count: float = math.inf
) -> Iterator[tuple[Sequence[T], int]]:
    """Each part, with its size. An item that is over `max_size` is a part by itself."""
    start = size = 0
    for end, item in enumerate(items):
        length = size_of(item)
        if end > start and (end - start >= max_count or size + length > max_size):
            yield items[start:end], size
            start, size = end, 0
        size += length
    if items:
        yield items[start:], size
