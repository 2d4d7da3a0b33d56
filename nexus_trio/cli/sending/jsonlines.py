"""Reading JSON Lines twice: to check all of it, and then to send it."""

import codecs
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO

import attrs

from ..._util.errors import ConfigurationError, NexusError
from ...messenger.errors import MessageError

CHUNK_MESSAGES = 5000
CHUNK_BYTES = 4 * 2**20
_SPOOL_BYTES = 32 * 2**20


@attrs.frozen
class CheckedLines:
    """A copy of the lines, since a pipe can be read only once and a file may change."""

    count: int
    _copy: IO[bytes]

    def close(self) -> None:
        self._copy.close()

    def chunks(self) -> Iterator[tuple[list[bytes], int]]:
        """The messages, a bounded list at a time, each with the number of its last line."""
        self._copy.seek(0)
        chunk, size, number = [], 0, 0
        for number, line in enumerate(self._copy, 1):
            if body := line[:-1]:
                chunk.append(body)
                size += len(body)
            if len(chunk) >= CHUNK_MESSAGES or size >= CHUNK_BYTES:
                yield chunk, number
                chunk, size = [], 0
        if chunk:
            yield chunk, number


def check_lines(
    file: IO[bytes],
    check: Callable[[bytes], None],
    max_size: int,
    advance: Callable[[int], None],
) -> CheckedLines:
    """Give every line that is not blank to `check`, and name the first that it refuses."""
    # Enough to see that a line is too long, without holding a file that has no line breaks.
    longest = max_size + len(codecs.BOM_UTF8 + b"\r\n") + 1
    with ExitStack() as on_error:
        copy = on_error.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
        count = number = 0
        try:
            while line := file.readline(longest):
                number += 1
                body = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
                if len(body) > max_size:
                    raise MessageError(f"it is over the max_message_size of {max_size} bytes")
                if body.strip():
                    check(body)
                    copy.write(body + b"\n")
                    count += 1
                else:
                    copy.write(b"\n")  # keeps the line numbers
                if number % CHUNK_MESSAGES == 0:
                    advance(CHUNK_MESSAGES)
            copy.flush()
        except MessageError as error:
            raise ConfigurationError(f"line {number}: {error}. Nothing was sent") from None
        except OSError as error:
            raise NexusError(f"cannot read and copy the file: {error}. Nothing was sent") from None
        on_error.pop_all()
    return CheckedLines(count, copy)
