"""Sends that overlap share a commit, and so the wait for the disk."""

from collections.abc import Iterator, Sequence

import attrs
import trio

from ..._util.wakeup import Wakeup
from ...messenger.envelope import Outgoing
from ..commits import COMMIT_BYTES, COMMIT_MESSAGES, commit_sized
from . import clock
from .database import Database
from .queue import Queue


@attrs.define(eq=False)
class _Send:
    batch: Sequence[Outgoing]
    size: int
    due: float | None
    #: It was in a commit that failed, and may be the reason.
    goes_alone: bool = False
    error: Exception | None = None


class Sends:
    """No task runs in the background. One of the senders commits for all, while the rest wait."""

    def __init__(self, database: Database, queue: Queue) -> None:
        self._database = database
        self._queue = queue
        self._waiting: dict[_Send, None] = {}  # a set that keeps its order
        self._is_committing = False
        self._commit_ended = Wakeup()

    async def send(self, batch: Sequence[Outgoing], delay: float) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        due = clock.wall() + delay if delay else None
        for part, size in commit_sized(batch):
            await self._wait_for_commit(_Send(part, size, due))

    async def _wait_for_commit(self, send: _Send) -> None:
        self._waiting[send] = None
        try:
            while send in self._waiting:
                if self._is_committing:
                    await self._commit_ended.wait()
                else:
                    await self._commit_for_all()
        finally:
            self._waiting.pop(send, None)
        if send.error is not None:
            raise send.error

    async def _commit_for_all(self) -> None:
        """If this is cancelled, nothing was written, and another sender takes over."""
        self._is_committing = True
        try:
            await trio.lowlevel.checkpoint()  # those whom the last commit woke may send again
            await self._commit(self._next_group())
        finally:
            self._is_committing = False
            self._commit_ended.set()
            self._commit_ended.clear()

    async def _commit(self, group: list[_Send]) -> None:
        def wanted() -> Iterator[tuple[Sequence[Outgoing], float | None]]:
            """This is read only once the lock is ours, since some may give up waiting for it."""
            return ((send.batch, send.due) for send in group if send in self._waiting)

        try:
            await self._database.call(lambda db: self._queue.insert(db, wanted()))
        except Exception as error:
            if len(group) > 1:
                for send in group:
                    send.goes_alone = True
                return
            group[0].error = error
        for send in group:
            self._waiting.pop(send, None)

    def _next_group(self) -> list[_Send]:
        group: list[_Send] = []
        count = size = 0
        for send in self._waiting:
            count, size = count + len(send.batch), size + send.size
            if group and (group[0].goes_alone or count > COMMIT_MESSAGES or size > COMMIT_BYTES):
                break
            group.append(send)
        return group
