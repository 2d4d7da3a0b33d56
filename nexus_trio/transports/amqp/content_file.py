"""Messages that wait in a temporary file, because they may not all fit in memory."""

import os
import tempfile
from typing import IO, NamedTuple

from .messages import Content


class Place(NamedTuple):
    offset: int
    properties_size: int
    body_size: int

    @property
    def size(self) -> int:
        return self.properties_size + self.body_size


class ContentFile:
    """It is made by the first write, and stays in memory up to `memory_bytes`."""

    def __init__(self, memory_bytes: int = 0) -> None:
        self._memory_bytes = memory_bytes
        self._file: IO[bytes] | None = None

    def write(self, content: Content) -> Place:
        file = self._file = self._file or self._create()
        offset = file.seek(0, os.SEEK_END)
        if file.write(content.properties) + file.write(content.body) < content.size:
            raise OSError("the disk is full")
        return Place(offset, len(content.properties), len(content.body))

    def read(self, place: Place) -> Content:
        assert self._file is not None
        self._file.seek(place.offset)
        return Content(self._file.read(place.properties_size), self._file.read(place.body_size))

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _create(self) -> IO[bytes]:
        if self._memory_bytes:
            return tempfile.SpooledTemporaryFile(self._memory_bytes)
        # Unbuffered, so that a full disk shows in `write` and not in some later call.
        return tempfile.TemporaryFile(buffering=0)
