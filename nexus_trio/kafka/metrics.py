"""The producer's metrics hooks. They run on the asyncio thread."""

from aiokafka.metrics import ProducerMetricsCollector

__all__ = ["ProducerMetricsCollector"]
