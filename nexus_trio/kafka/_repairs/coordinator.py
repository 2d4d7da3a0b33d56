"""A consumer's dealings with its group: reading commits, making them, and proving membership."""

import asyncio
import math
import time
from typing import Any

from aiokafka import errors
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest

from .network import forget

#: A century. Kafka forgets the commits of a group that has had no member for a week, unless they
#: say how long to keep them. Versions 2 to 4 of the request can, and aiokafka speaks 2 and 3.
COMMIT_RETENTION_MS = 100 * 365 * 24 * 3600 * 1000


def check_offsets_answer(answer: Any, group: str) -> None:
    """aiokafka ignores an error for the whole group, and takes the empty rest for "no commit"."""
    if code := getattr(answer, "error_code", 0):
        raise errors.for_code(code)(group)


class Coordinator(GroupCoordinator):  # type: ignore[misc]
    retention_ms: int = OffsetCommitRequest.DEFAULT_RETENTION_TIME
    #: When the last heartbeat that found no rebalance was sent, by each clock.
    _confirmed_at = (-math.inf, -math.inf)

    @classmethod
    def take_over(cls, plain: Any) -> None:
        plain.__class__ = cls

    async def _send_req(self, request: Any) -> Any:
        if isinstance(request, OffsetCommitRequest):
            request._retention_time = self.retention_ms
        answer = await super()._send_req(request)
        if isinstance(request, OffsetFetchRequest):
            try:
                check_offsets_answer(answer, self.group_id)
            except (errors.NotCoordinatorError, errors.CoordinatorNotAvailableError):
                self.coordinator_dead()
                raise
        return answer

    def _do_commit_offsets(self, assignment: Any, offsets: Any) -> asyncio.Task[None]:
        # A commit goes on when its caller gives up, and asyncio would log its error as unread.
        task = asyncio.create_task(self._commit_as_member(assignment, offsets))
        task.add_done_callback(forget)
        return task

    async def _commit_as_member(self, assignment: Any, offsets: Any) -> None:
        # A consumer that was put out of its group commits as a non-member, which an empty
        # group accepts. It would undo the commits of those that had its partitions meanwhile.
        is_out = self.generation < 0 or not assignment.active
        if offsets and is_out and self._subscription.partitions_auto_assigned():
            raise errors.UnknownMemberIdError(self.group_id)
        await super()._do_commit_offsets(assignment, offsets)

    async def _do_heartbeat(self) -> bool:
        sent_at = time.monotonic(), time.time()
        answered: bool = await super()._do_heartbeat()
        if answered and not self._rejoin_needed_fut.done():
            self._confirmed_at = sent_at
        return answered

    async def confirm(self, lease: float, timeout: float) -> bool:
        """True if the partitions stay ours for `lease` seconds from this call.

        If not, a rebalance is due. A commit cannot show that, since it also succeeds while a
        rebalance waits for us. After a heartbeat that finds none, the group waits for a whole
        `timeout` before it moves on.
        """
        lease_ends = time.monotonic() + lease
        while not self._rejoin_needed_fut.done():
            if timeout - self._unconfirmed_seconds() > max(lease_ends - time.monotonic(), 0):
                return True
            await self.ensure_coordinator_known()
            if not await self._do_heartbeat():
                await asyncio.sleep(self._retry_backoff_ms / 1000)
        return False

    def _unconfirmed_seconds(self) -> float:
        # The monotonic clock stands still while the machine sleeps, and the other can be set back.
        steady, wall = self._confirmed_at
        return max(time.monotonic() - steady, time.time() - wall)
