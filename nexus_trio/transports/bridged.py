"""A transport whose client is written for asyncio: a session on the bridge, and one hop a call."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from .._bridge.bridge import Bridge
from .._util.wakeup import Wakeup
from ..messenger.envelope import Delivery, Outgoing
from ..messenger.failed import FailedMessage, FailedStore, Failure
from ..messenger.serializer import Serializer
from ..messenger.state import SharedState, Swap
from ..messenger.transport import Transport, TransportStatistics


class Session(Protocol):
    """All that one transport has on the asyncio thread."""

    async def start(self) -> None:
        """Reach the broker, so that a wrong address or password shows at once."""

    async def stop(self) -> None:
        """Hand back what is held, and disconnect. Nothing cancels it: it limits its own time."""

    async def statistics(self) -> TransportStatistics: ...


class Consuming(Protocol):
    """The part of a session that takes and settles messages, by the rules of `Receiver`."""

    async def get(self, limit: int, max_bytes: int) -> Sequence[Delivery]: ...
    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]: ...
    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]: ...
    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]: ...
    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]: ...
    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None: ...


class BridgedTransport(Transport):
    """A subclass makes `session` and `_consumer`, and adds the calls in which brokers differ."""

    session: Session
    _consumer: Consuming

    def __init__(self, bridge: Bridge, serializer: Serializer, max_message_size: int) -> None:
        super().__init__(serializer, max_message_size)
        self._bridge = bridge
        self._call = bridge.call
        self._recalled = Wakeup()

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        return await self._call(self._consumer.get, limit, max_bytes)

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self._consumer.ack, deliveries)

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        return await self._call(self._consumer.reject, failures)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self._consumer.release, deliveries)

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self._consumer.renew, deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._call(self._consumer.record_attempts, attempts)

    async def statistics(self) -> TransportStatistics:
        return await self._call(self.session.statistics)

    async def wait_recalled(self) -> None:
        await self._recalled.wait()

    def _on_recall(self) -> None:
        """For the session to call, on the asyncio thread, when the broker wants deliveries back."""
        self._bridge.post_back(self._recalled.set)


class BridgedFailedStore(FailedStore):
    """Trio's side of a failed store that runs on the asyncio thread."""

    def __init__(self, bridge: Bridge, store: FailedStore) -> None:
        self._call = bridge.call
        self._store = store

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._call(self._store.next_page)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._store.requeue, messages)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._store.remove, messages)


class BridgedState(SharedState):
    """Trio's side of shared state that runs on the asyncio thread."""

    def __init__(self, bridge: Bridge, state: SharedState) -> None:
        self._call = bridge.call
        self._state = state

    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        return await self._call(self._state.read, names)

    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None:
        await self._call(self._state.write, entries, seconds)

    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        return await self._call(self._state.swap, swap, batch, delay)

    async def prune(self) -> bool:
        return await self._call(self._state.prune)


@asynccontextmanager
async def open_bridged(make: Callable[[Bridge], BridgedTransport]) -> AsyncIterator[Transport]:
    """Start the transport's session, and stop it however the block ends, cancelled or not."""
    async with Bridge() as bridge:
        transport = make(bridge)
        try:
            await bridge.call(transport.session.start)
            yield transport
        finally:
            with trio.CancelScope(shield=True):
                await bridge.call(transport.session.stop)
