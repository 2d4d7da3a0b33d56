"""The partitioner that agrees with Java's."""

from aiokafka.partitioner import DefaultPartitioner, murmur2

__all__ = ["DefaultPartitioner", "murmur2"]
