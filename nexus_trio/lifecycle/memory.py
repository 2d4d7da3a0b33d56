"""The default memory probe."""

import psutil


def resident_memory() -> int:
    """This process's resident set size in bytes: its size now, not its peak."""
    return psutil.Process().memory_info().rss
