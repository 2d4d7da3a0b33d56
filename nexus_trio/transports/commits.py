"""How many messages a SQL database is given at a time."""

from collections.abc import Iterator, Sequence

from .._util.slices import slices
from ..messenger.envelope import Outgoing

# On SQLite, an ack or a renewal waits for one commit of sends at most, so these bound its wait.
COMMIT_MESSAGES, COMMIT_BYTES = 10_000, 16 * 2**20


def commit_sized(batch: Sequence[Outgoing]) -> Iterator[tuple[Sequence[Outgoing], int]]:
    """Slices that each fit a commit, with the size of their bodies."""
    return slices(batch, lambda message: len(message.body or b""), COMMIT_BYTES, COMMIT_MESSAGES)
