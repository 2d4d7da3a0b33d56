"""aiokafka's range assignor."""

from aiokafka.coordinator.assignors.range import RangePartitionAssignor

__all__ = ["RangePartitionAssignor"]
