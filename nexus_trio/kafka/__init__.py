"""aiokafka's API, on Trio. The real aiokafka does the work, on a thread of its own."""

try:
    import aiokafka as _aiokafka
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The Kafka client needs aiokafka: pip install 'nexus-trio[kafka]'", name=error.name
    ) from error

from .abc import ConsumerRebalanceListener
from .admin import AIOKafkaAdminClient
from .consumer import AIOKafkaConsumer
from .delivery import Delivery
from .errors import ConsumerStoppedError, IllegalOperation
from .metrics import ProducerMetricsCollector
from .producer import AIOKafkaProducer
from .structs import ConsumerRecord, OffsetAndMetadata, OffsetAndTimestamp, TopicPartition

__version__: str = _aiokafka.__version__

__all__ = [
    "AIOKafkaAdminClient",
    "AIOKafkaConsumer",
    "AIOKafkaProducer",
    "ConsumerRebalanceListener",
    "ConsumerRecord",
    "ConsumerStoppedError",
    "Delivery",
    "IllegalOperation",
    "OffsetAndMetadata",
    "OffsetAndTimestamp",
    "ProducerMetricsCollector",
    "TopicPartition",
]
