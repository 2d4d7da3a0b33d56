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
        self._confirmed_at = -math.inf

    def fence_commits(self) -> None:
        """Call this once the consumer has started.

        A consumer that was put out of its group commits as a non-member, which an empty group
        accepts. It would undo the commits of those that had its partitions meanwhile.
        """
        coordinator = self._consumer._coordinator
        send = coordinator._do_commit_offsets

        async def send_as_member(assignment: Any, offsets: Any) -> None:
            if coordinator.generation < 0 or not assignment.active:
                raise errors.UnknownMemberIdError(coordinator.group_id)
            await send(assignment, offsets)

        coordinator._do_commit_offsets = send_as_member

    async def confirm(self) -> bool:
        """True if the partitions stay ours for a lease from this call. If not, a rebalance is due.

        A commit cannot show that, since it also succeeds while a rebalance waits for us. After a
        heartbeat that finds none, the group waits a whole `membership_timeout` before it moves on.
        """
        coordinator = self._consumer._coordinator
        needed_until = time.monotonic() + self._lease
        while not coordinator._rejoin_needed_fut.done():
            if self._confirmed_at + self._timeout >= max(needed_until, time.monotonic()):
                return True
            await coordinator.ensure_coordinator_known()
            sent_at = time.monotonic()
            answered = await coordinator._do_heartbeat()
            if coordinator._rejoin_needed_fut.done():
                break
            if answered:
                self._confirmed_at = sent_at
            else:
                await asyncio.sleep(coordinator._retry_backoff_ms / 1000)
        return False
