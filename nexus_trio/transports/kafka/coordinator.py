"""Knowing that the group still counts this worker in, whatever pauses the process has had.

aiokafka does not tell, which is why this file reaches into its private parts.
"""

import asyncio
import math
import time
from typing import Any

from aiokafka import errors

from .settings import Settings


class Coordinator:
    """The group's coordinator, as one consumer sees it."""

    def __init__(self, consumer: Any, settings: Settings) -> None:
        self._consumer = consumer
        self._timeout, self._lease = settings.membership_timeout, settings.lease
        #: When the last heartbeat that found no rebalance was sent, by each clock.
        self._confirmed_at = (-math.inf, -math.inf)

    def attach(self) -> None:
        """Call this once the consumer has started."""
        coordinator = self._consumer._coordinator
        commit, heartbeat = coordinator._do_commit_offsets, coordinator._do_heartbeat

        async def commit_as_member(assignment: Any, offsets: Any) -> None:
            # A consumer that was put out of its group commits as a non-member, which an empty
            # group accepts. It would undo the commits of those that had its partitions meanwhile.
            if coordinator.generation < 0 or not assignment.active:
                raise errors.UnknownMemberIdError(coordinator.group_id)
            await commit(assignment, offsets)

        async def timed_heartbeat() -> bool:
            sent_at = time.monotonic(), time.time()
            answered: bool = await heartbeat()
            if answered and not coordinator._rejoin_needed_fut.done():
                self._confirmed_at = sent_at
            return answered

        coordinator._do_commit_offsets = commit_as_member
        coordinator._do_heartbeat = timed_heartbeat

    async def confirm(self) -> bool:
        """True if the partitions stay ours for a lease from this call. If not, a rebalance is due.

        A commit cannot show that, since it also succeeds while a rebalance waits for us. After a
        heartbeat that finds none, the group waits a whole `membership_timeout` before it moves on.
        """
        coordinator = self._consumer._coordinator
        lease_ends = time.monotonic() + self._lease
        while not coordinator._rejoin_needed_fut.done():
            if self._seconds_left() > max(lease_ends - time.monotonic(), 0):
                return True
            await coordinator.ensure_coordinator_known()
            if not await coordinator._do_heartbeat():
                await asyncio.sleep(coordinator._retry_backoff_ms / 1000)
        return False

    def _seconds_left(self) -> float:
        # The monotonic clock stands still while the machine sleeps, and the other can be set back.
        steady, wall = self._confirmed_at
        return self._timeout - max(time.monotonic() - steady, time.time() - wall)
