"""The two clocks of a file: the wall clock for due times, and the machine's uptime for leases."""

import functools
import time
from pathlib import Path


def wall() -> float:
    """Seconds since the epoch. It means the same after a reboot, but it can be set."""
    return time.time()


def uptime() -> float:
    """Seconds on a clock that nobody can set, and that every process of this boot shares.

    Like Trio's clock, it stands still while the machine is suspended. Every worker sleeps then,
    so a clock that went on would take leases from holders that are alive and cannot tell.
    """
    return time.monotonic() - _namespace_offset()


@functools.cache
def _namespace_offset() -> float:
    """How far Linux has shifted this container's monotonic clock from the machine's."""
    try:
        lines = Path("/proc/self/timens_offsets").read_text().splitlines()
    except OSError:  # a system without time namespaces
        return 0
    _, seconds, nanoseconds = lines[0].split()
    return int(seconds) + int(nanoseconds) / 1e9
