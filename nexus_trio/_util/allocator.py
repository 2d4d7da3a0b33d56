"""Keeping glibc's allocator from hoarding the memory of very large messages."""

import functools
import platform
from typing import Any

LARGE_BLOCK = 8 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def return_large_blocks() -> None:
    """From now on, the process gives each large block back to the system when it is freed.

    glibc would keep freed blocks of up to 32 MiB, and they seldom fit the next body.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BLOCK)


def return_freed_memory() -> None:
    """glibc keeps what a thread frees for that thread: about 60 MiB after records of 15 MiB."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    import ctypes  # slow to import, and seldom needed

    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
