"""Getting rid of the copies that aiokafka makes of a record on its way from the socket."""

import ctypes
import sys
from typing import Any

from aiokafka import TopicPartition

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def free_prefetch(consumer: Any, name: TopicPartition) -> None:
    """Call this before a seek or a pause makes the consumer drop an answer that is half read.

    Its reader is in a reference cycle, and large records make too few objects for the garbage
    collector to run, so hundreds of MiB would pile up.
    """
    answer = getattr(consumer._fetcher._records.get(name), "_partition_records", None)
    if answer is not None and answer._records_iterator is not None:
        answer._records_iterator.close()


def return_freed_memory() -> None:
    """glibc keeps what a thread frees for that thread: about 60 MiB after records of 15 MiB."""
    if _malloc_trim is not None:
        _malloc_trim(0)
