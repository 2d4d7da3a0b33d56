"""The smallest worker. From the top of the checkout:

nexus-trio send examples.orders:worker OrderPlaced --file examples/orders.jsonl
nexus-trio consume examples.orders:worker --limit 5
"""

import attrs

from nexus_trio import Worker


@attrs.frozen
class OrderPlaced:
    order_id: int
    item: str


worker = Worker("sqlite:///orders.db")


@worker.handler
async def ship(order: OrderPlaced) -> None:
    print("shipping order", order.order_id, "of", order.item)
