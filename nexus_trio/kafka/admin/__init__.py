"""Managing topics, configs and groups."""

from aiokafka.admin import NewPartitions, NewTopic, RecordsToDelete

from .client import AIOKafkaAdminClient

__all__ = ["AIOKafkaAdminClient", "NewPartitions", "NewTopic", "RecordsToDelete"]
