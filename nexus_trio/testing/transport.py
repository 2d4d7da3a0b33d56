"""The two ends of a `memory://` queue: the test's, and the worker's, where faults strike."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import trio

from .._util.backoff import chance
from .._util.wakeup import Wakeup
from ..messenger.envelope import Delivery, Outgoing
from ..messenger.errors import TransportError
from ..messenger.failed import Failure
from ..messenger.queued import OnRemoved
from ..messenger.sends import Send
from ..messenger.serializer import Serializer
from ..messenger.tables import QueueTable
from ..transports.memory import MemoryBroker, MemoryTransport
from .faults import Faults
from .recorder import note_fault


class SeededTransport(MemoryTransport):
    """The seed decides at which calls other tasks get in, as a broker's speed would."""

    async def _begin(self) -> None:
        if chance.get().random() < 1 / 4:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()


class SimulatedProcess:
    """It lasts from a start of the worker to its crash or its end."""

    def __init__(
        self, faults: Faults, nursery: trio.Nursery, on_change: Callable[[], None]
    ) -> None:
        self.faults = faults
        self.nursery = nursery
        self.on_change = on_change
        self.transports: list[FaultyTransport] = []
        self.crashed = False

    def crash(self, when: str) -> None:
        if not self.crashed:
            note_fault(f"the process dies {when}")
            self.crashed = True
            self.nursery.cancel_scope.cancel()
            for transport in self.transports:
                transport.lose(transport.held(), suspect=True)

    async def crash_soon(self) -> None:
        """Handlers take anything from no time to hours, so the wait is drawn from a wide range."""
        random = chance.get()
        for _ in range(random.randrange(4)):
            await trio.lowlevel.checkpoint()
        await trio.sleep(random.choice([0, 10 ** random.uniform(-3, 2)]))
        if any(transport.held() for transport in self.transports):
            self.crash("with messages in hand")


class FaultyTransport(SeededTransport):
    """Leases end only by a fault. With no timer to renew them, a deadlock is plain to see."""

    def __init__(
        self,
        process: SimulatedProcess,
        serializer: Serializer,
        broker: MemoryBroker,
        max_message_size: int,
        on_sent: Callable[[list[Any]], None],
        table: QueueTable | None = None,
    ) -> None:
        super().__init__(serializer, broker, math.inf, max_message_size)
        self._process = process
        self._on_sent = on_sent
        self._table = table
        self._away_until = -math.inf
        self._recalled = Wakeup()
        process.transports.append(self)

    def table(self) -> QueueTable | None:
        return self._table

    def held(self) -> list[Delivery]:
        holders = (entry.holder for entry in self.broker.leased.values())
        return [
            holder for holder in holders if holder is not None and holder.receipt is self.receipt
        ]

    def lose(self, deliveries: Iterable[Delivery], *, suspect: bool) -> None:
        """The broker takes these back. No message is to blame, so none comes near to parking."""
        for delivery in deliveries:
            entry = self.broker.leased.get(int(delivery.id))
            if entry is not None and entry.holder is delivery:
                entry.attempts = min(entry.attempts, delivery.attempts)
                entry.crashes = min(entry.crashes, 2)
                entry.suspect |= suspect
                self.broker.hand_back(entry)

    async def send_encoded(self, send: Send) -> list[str | None]:
        ids = await super().send_encoded(send)
        if not self._process.crashed:
            self._on_sent([message for message, id in zip(send.messages, ids, strict=True) if id])
        return ids

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        # Outages spare sends, since an error or a wait could use a correct handler's attempt.
        await self._begin()
        if not self._process.crashed:
            self.broker.catch_up()
            for message in batch:
                self.broker.add(message, delay)

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        await self._reach_broker()
        deliveries, faults = await super().get(limit, max_bytes, skip), self._process.faults
        if _strikes(faults.crashes / 2, len(deliveries)):
            self._process.nursery.start_soon(self._process.crash_soon)
        if _strikes(faults.revocations, len(deliveries)):
            self._process.nursery.start_soon(self._revoke_soon)
        if _strikes(faults.outages, len(deliveries)):
            seconds = chance.get().uniform(0.1, 5)
            self._away_until = trio.current_time() + seconds
            note_fault(f"the broker is away for {seconds:.3f} s")
        return deliveries

    async def wait_recalled(self) -> None:
        await self._recalled.wait()

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        await self._reach_broker()
        faults = self._process.faults
        if _strikes(faults.crashes / 2, len(deliveries)):
            self._process.crash("between handling and the ack")
        for delivery in deliveries if faults.lost_acks and not self._process.crashed else ():
            if _strikes(faults.lost_acks):
                note_fault(f"the ack of message {delivery.id} is lost")
                self.lose([delivery], suspect=True)
        return self._changed(await super().ack(deliveries))

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        await self._reach_broker()
        return self._changed(await super().reject(failures))

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        await self._reach_broker()
        return self._changed(await super().release(deliveries))

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        await self._reach_broker()
        return self._changed(await super().defer(deliveries))

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._reach_broker()
        await super().record_attempts(attempts)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await super()._purge(type, on_removed)
        self._changed(())

    async def _revoke_soon(self) -> None:
        random = chance.get()
        await trio.sleep(random.choice([0, 10 ** random.uniform(-3, 1)]))
        if not (held := self.held()):
            return
        warned = random.random() < 0.5
        note_fault(f"{len(held)} held message(s) are revoked{'' if warned else ' at a stroke'}")
        for delivery in held:
            delivery.recalled = True
        if not warned:
            self.lose(held, suspect=False)
        self._recalled.set()

    async def _reach_broker(self) -> None:
        if trio.current_time() < self._away_until and not self._process.crashed:
            await trio.lowlevel.checkpoint()
            raise TransportError("the simulated broker is away")

    def _changed(self, lost: Sequence[Delivery]) -> Sequence[Delivery]:
        if not self.broker.entries:  # or else there is no point in waking `wait_idle`
            self._process.on_change()
        return lost


def _strikes(rate: float, messages: int = 1) -> bool:
    return rate > 0 and messages > 0 and chance.get().random() < 1 - (1 - rate) ** messages
