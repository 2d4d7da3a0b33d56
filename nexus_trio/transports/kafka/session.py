"""All that one transport does on the asyncio thread. Each method is one hop from Trio."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.failed import Failure
from ...messenger.queued import OnRemoved
from ...messenger.transport import TransportStatistics
from .assignment import Settlement
from .backlog import Backlog
from .clients import Clients
from .errors import NoTopicIdError
from .failed import FailedTopic
from .member import Member
from .partition import Partition
from .preparing import prepare
from .purging import purge
from .records import Draft
from .settings import Settings
from .writer import Writer


class Session:
    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._on_recall = on_recall
        self.clients = Clients(settings)
        self.failed = FailedTopic(self.clients)
        self.backlog = Backlog(self.clients, self.failed)
        self._writer = Writer(self.clients, settings.topic)
        self._prepared = self._has_joined = False
        # Made by the first fetch, so that sending or counting never causes a rebalance.
        self._member: Member | None = None

    async def start(self) -> None:
        await self.clients.start()

    async def stop(self) -> None:
        if self._member is not None:
            await self._member.close()  # first, since it uses the other clients
        await asyncio.gather(self._writer.stop(), self.failed.stop(), self.clients.stop())

    async def prepare(self) -> None:
        if not self._prepared:
            await prepare(self.clients)
            self._prepared = True

    async def publish(self, drafts: Sequence[Draft]) -> None:
        refused = await self._writer.write(drafts)
        for index, error in refused.items():
            if len(drafts) > 1:
                error.add_note(
                    f"Kafka refused {len(refused)} of {len(drafts)} messages, the first of them at "
                    f"index {index}, and has the others."
                )
            raise error

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        member = await self._join()
        if member.fatal is not None:
            self._member, self._prepared = None, False
            await asyncio.shield(member.close())
            raise member.fatal
        return await member.assignment.get(limit, max_bytes)

    async def wait(self) -> None:
        await (await self._join()).wait()

    def blocked_by(self) -> str | None:
        """The one method that is safe to call from Trio's thread."""
        member = self._member
        return None if member is None else member.assignment.blocked_by

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._settle(deliveries, Partition.finish)

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        def still_to_copy(delivery: Delivery) -> bool:
            partition: Partition = delivery.receipt.partition
            return partition.owned and partition.holds(delivery)

        deliveries = [failure.delivery for failure in failures]
        await self.renew(deliveries)  # or we might park what another worker is handling by now
        ours = [failure for failure in failures if still_to_copy(failure.delivery)]
        refused = await self.failed.park(ours)
        for error in refused.values():
            # The others are parked, and must not be copied again when this call is repeated.
            await self.ack([f.delivery for index, f in enumerate(ours) if index not in refused])
            raise error
        return await self.ack(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._settle(deliveries, Partition.hand_back)

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        member = self._member
        return deliveries if member is None else await member.assignment.renew(deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._settle(list(attempts), lambda p, its: p.record((d, attempts[d]) for d in its))

    async def statistics(self) -> TransportStatistics:
        return await self.backlog.statistics()

    async def oldest_age(self) -> float | None:
        """A worker reads only its own partitions, so that a group reads each of them once."""
        if self._member is None:
            return await self.backlog.oldest_age()
        own = set(self._member.assignment.partitions)
        return await self.backlog.oldest_age(own) if own else None

    async def purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await purge(self.clients, self.failed, type, on_removed)

    async def _join(self) -> Member:
        try:
            await self.prepare()
        except NoTopicIdError as error:
            if self._has_joined:  # the brokers told ids before, so a running worker waits for them
                raise TransportError(str(error)) from None
            raise
        if self._member is None:
            self._has_joined = True
            self._member = Member(self.clients, self.failed, self._on_recall)
        return self._member

    async def _settle(self, deliveries: Sequence[Delivery], how: Settlement) -> Sequence[Delivery]:
        member = self._member
        return deliveries if member is None else await member.assignment.settle(deliveries, how)
