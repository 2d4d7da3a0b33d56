"""Getting rid of the copies that aiokafka makes of a record on its way from the socket."""

from typing import Any

from aiokafka import TopicPartition


def free_prefetch(consumer: Any, name: TopicPartition) -> None:
    """Call this before a seek or a pause makes the consumer drop an answer that is half read.

    Its reader is in a reference cycle, and large records make too few objects for the garbage
    collector to run, so hundreds of MiB would pile up.
    """
    answer = getattr(consumer._fetcher._records.get(name), "_partition_records", None)
    if answer is not None and answer._records_iterator is not None:
        answer._records_iterator.close()
