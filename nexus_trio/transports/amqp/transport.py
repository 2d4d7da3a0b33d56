"""A RabbitMQ exchange and its queues as a `Transport`."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

import aiormq  # noqa: F401 (first, so that a missing extra is reported under this name)
import trio

from ..._bridge.bridge import Bridge
from ...actors.wakeup import Wakeup
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ...messenger.serializer import Serializer
from ...messenger.transport import Transport, TransportStatistics, id_set
from ..dsn import Dsn
from .failed import FailedReader
from .session import Session
from .settings import Settings


class AmqpTransport(Transport):
    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(serializer, settings.max_message_size)
        self.attributes = {
            "messaging.system": "rabbitmq",
            "messaging.destination.name": ",".join(settings.consumed),
        }
        self._settings = settings
        self._bridge = bridge
        self._call = bridge.call
        self._recalled = Wakeup()
        self.session = bridge.call_now(
            Session, settings, lambda: bridge.post_back(self._recalled.set)
        )

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._call(self.session.publish, batch, delay)

    async def prepare(self) -> None:
        await self._call(self.session.prepare)

    async def get(self, limit: int, max_bytes: int) -> Sequence[Delivery]:
        return await self._call(self.session.get, limit, max_bytes)

    async def wait(self, timeout: float) -> None:
        await self._call(self.session.wait, timeout)

    async def wait_recalled(self) -> None:
        await self._recalled.wait()

    async def ack(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.ack, deliveries)

    async def reject(self, failures: Sequence[Failure]) -> Sequence[Delivery]:
        return await self._call(self.session.reject, failures)

    async def release(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.release, deliveries)

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.renew, deliveries)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._call(self.session.record_attempts, attempts)

    async def statistics(self) -> TransportStatistics:
        return await self._call(self.session.statistics)

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        wanted = None if ids is None else id_set(ids)
        reader = self._bridge.call_now(FailedReader, self._settings, self.session.publisher, wanted)
        try:
            await self._call(reader.open)
            yield _FailedStore(self._bridge, reader)
        finally:
            with trio.CancelScope(shield=True):  # it has its own time limit
                await self._call(reader.line.close)


class _FailedStore(FailedStore):
    def __init__(self, bridge: Bridge, reader: FailedReader) -> None:
        self._call = bridge.call
        self._reader = reader

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._call(self._reader.next_page)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._reader.requeue, messages)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._reader.remove, messages)


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with Bridge() as bridge:
        transport = AmqpTransport(bridge, settings, serializer)
        try:
            await bridge.call(transport.session.publisher)
            yield transport
        finally:
            with trio.CancelScope(shield=True):  # each step of it has its own time limit
                await bridge.call(transport.session.stop)
