"""All that one transport does on the asyncio thread. Each method is one hop from Trio."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import Failure
from ...messenger.transport import TransportStatistics
from .assignment import Settlement
from .clients import Clients, talking_to
from .failed import FailedTopic
from .ledger import Ledger
from .member import Member
from .partition import Partition
from .records import drafts_of
from .settings import Settings


class Session:
    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_recall = on_recall
        self.clients = Clients(settings)
        self.failed = FailedTopic(self.clients)
        self._prepared = False
        # Made by the first fetch, so that sending or counting never causes a rebalance.
        self._member: Member | None = None

    async def start(self) -> None:
        await self.clients.start()

    async def stop(self) -> None:
        if self._member is not None:
            await self._member.close()  # first, since it uses the other clients
        await self.clients.stop()

    async def prepare(self) -> None:
        self._settings.require_group()
        if not self._prepared:
            async with talking_to(self._settings):
                await self.clients.partitions(self._settings.topic)
            await self.failed.prepare()
            self._prepared = True

    async def publish(self, batch: Sequence[Outgoing]) -> None:
        await self.clients.write(self._settings.topic, drafts_of(batch))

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
            partition: Partition = delivery.receipt[0]
            return partition.owned and partition.holds(delivery)

        deliveries = [failure.delivery for failure in failures]
        await self.renew(deliveries)  # or we might park what another worker is handling by now
        await self.failed.park([failure for failure in failures if still_to_copy(failure.delivery)])
        return await self.ack(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._settle(deliveries, Partition.hand_back)

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        member = self._member
        return deliveries if member is None else await member.assignment.renew(deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._settle(list(attempts), lambda p, its: p.record((d, attempts[d]) for d in its))

    async def statistics(self) -> TransportStatistics:
        settings = self._settings
        async with talking_to(settings):
            names = await self.clients.partitions(settings.topic)
            ledgers = await self.clients.ledgers(names) if settings.group else {}
            async with self.clients.reader() as reader:
                begins = await reader.beginning_offsets(names)
                ends = await reader.end_offsets(names)
        lag = 0
        for name in names:
            ledger = ledgers.get(name) or Ledger(settings.start_at(name, begins, ends))
            restarts = ledger.offset > ends[name]  # out of range, so it will be read from the start
            lag += (Ledger(0) if restarts else ledger).unfinished(begins[name], ends[name])
        parked, requeued = await self.failed.count() if settings.group else (0, 0)
        return TransportStatistics(lag + requeued, 0, 0, parked)

    async def _join(self) -> Member:
        await self.prepare()
        if self._member is None:
            self._member = Member(self.clients, self._on_recall)
        return self._member

    async def _settle(self, deliveries: Sequence[Delivery], how: Settlement) -> Sequence[Delivery]:
        member = self._member
        return deliveries if member is None else await member.assignment.settle(deliveries, how)
