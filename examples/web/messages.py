"""All that the web applications share with the worker."""

import os

import attrs

QUEUE = os.environ.get("QUEUE", "sqlite:///queue.db")


@attrs.frozen
class OrderPlaced:
    order_id: int
