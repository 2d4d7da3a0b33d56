"""Message types for tests."""

import attrs


@attrs.frozen
class Order:
    id: int
    customer: str | None = None
    note: str = ""


@attrs.frozen
class Refund:
    id: int
    customer: str | None = None


def orders(count):
    return [Order(id) for id in range(count)]
