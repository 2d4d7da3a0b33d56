"""A Redis stream and consumer group as a `Transport`."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

from ..._bridge.bridge import Bridge
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ...messenger.serializer import Serializer
from ...messenger.transport import Transport, TransportStatistics, id_set
from ..dsn import Dsn
from .failed import FailedStream
from .session import Session
from .settings import Settings


class RedisTransport(Transport):
    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(serializer, settings.max_message_size)
        self.lease = settings.lease
        self.attributes = {
            "messaging.system": "redis",
            "messaging.destination.name": settings.stream,
            "messaging.consumer.group.name": settings.group,
        }
        self._bridge = bridge
        self._call = bridge.call
        self.session = bridge.call_now(Session, settings)
        self._consumer = self.session.consumer

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._call(self.session.publish, batch, delay)

    async def prepare(self) -> None:
        await self.get(0, 0)

    async def get(self, limit: int, max_bytes: int) -> Sequence[Delivery]:
        return await self._call(self._consumer.get, limit, max_bytes)

    async def wait(self, timeout: float) -> None:
        await self._call(self.session.lookout.wait, timeout)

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

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        stream = FailedStream(self.session.link, None if ids is None else id_set(ids))
        await self._call(stream.begin)
        yield _FailedStore(self._bridge, stream)


class _FailedStore(FailedStore):
    def __init__(self, bridge: Bridge, stream: FailedStream) -> None:
        self._call = bridge.call
        self._stream = stream

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._call(self._stream.next_page)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._stream.end, messages, "requeue")

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._call(self._stream.end, messages, "remove")


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with Bridge() as bridge:
        transport = RedisTransport(bridge, settings, serializer)
        try:
            await bridge.call(transport.session.link.call, "PING")
            yield transport
        finally:
            with trio.CancelScope(shield=True):  # it has its own time limit
                await bridge.call(transport.session.stop)
