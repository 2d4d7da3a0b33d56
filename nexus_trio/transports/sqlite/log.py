"""Reading the write-ahead log, `<file>-wal`, as https://sqlite.org/fileformat.html lays it out."""

import os
import struct
from collections.abc import Iterator

_HEADER = struct.Struct(">8xI4x8s8x")  # the page size and the salt
_FRAME = struct.Struct(">I4x8s8x40xi")  # the page's number, the salt, and page 1's schema cookie
_FRAME_HEADER_SIZE = 24

#: How many values a schema cookie can have.
COOKIES = 2**31
#: Those that `Connection.stamp` gives are multiples of this. SQLite itself counts up by one.
STAMP_UNIT = 64


def salt_of(log: int) -> bytes:
    """A random name that the log gets each time it starts again. An empty log has none."""
    return os.pread(log, 8, 16)


def descends_from(salt: bytes, earlier: bytes) -> bool:
    """True for one log, which may have started again: the first half of its salt counts that."""
    restarts = (int.from_bytes(salt[:4]) - int.from_bytes(earlier[:4])) % 2**32
    return salt == earlier or 0 < restarts < 1000


def cookies_in(log: int) -> Iterator[int]:
    """Each schema cookie that copying the log, or a part of it, would leave in the file."""
    if len(header := os.pread(log, _HEADER.size, 0)) < _HEADER.size:
        return
    page_size, salt = _HEADER.unpack(header)
    offset = _HEADER.size
    while len(frame := os.pread(log, _FRAME.size, offset)) == _FRAME.size:
        page, its_salt, cookie = _FRAME.unpack(frame)
        if its_salt != salt:  # left over from before the log started again
            return
        if page == 1:
            yield cookie
        offset += _FRAME_HEADER_SIZE + page_size
