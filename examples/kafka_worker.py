"""A worker on Kafka. Start a broker with `nox -s kafka`, and from the top of the checkout:

nexus-trio send examples.kafka_worker:worker StockChanged '{"sku": "tea", "units": 5}' --key tea
nexus-trio consume examples.kafka_worker:worker
"""

import attrs

from nexus_trio import Tombstone, Worker


@attrs.frozen
class StockChanged:
    sku: str
    units: int


worker = Worker("kafka://localhost:9092/stock?group=shop-window")


@worker.handler
async def show(change: StockChanged) -> None:
    print(change.sku, "now has", change.units, "units")


@worker.handler
async def withdraw(tombstone: Tombstone) -> None:
    print(tombstone.key, "is no longer sold")
