"""Keeping the C allocator from hoarding the memory of very large messages."""

import functools
import platform

LARGE_BLOCK = 8 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def return_large_blocks() -> None:
    """From now on, the process gives each large block back to the system when it is freed.

    SQLite makes two copies of a body whenever it writes that row's lease. glibc would keep freed
    blocks of up to 32 MiB, and they seldom fit the next body.
    """
    if platform.libc_ver()[0] == "glibc":
        import ctypes  # slow to import, and seldom needed

        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BLOCK)
