"""How many messages a SQL database is given at a time."""

from collections.abc import Iterator, Sequence

from ..messenger.envelope import Outgoing

# On SQLite, an ack or a renewal waits for one commit of sends at most, so these bound its wait.
COMMIT_MESSAGES, COMMIT_BYTES = 10_000, 16 * 2**20


def commit_sized(batch: Sequence[Outgoing]) -> Iterator[tuple[Sequence[Outgoing], int]]:
    """Slices that each fit a commit, with the size of their bodies."""
    start = size = 0
    for index, message in enumerate(batch):
        length = len(message.body or b"")
        if index - start == COMMIT_MESSAGES or (size and size + length > COMMIT_BYTES):
            yield batch[start:index], size
            start, size = index, 0
        size += length
    yield batch[start:], size
