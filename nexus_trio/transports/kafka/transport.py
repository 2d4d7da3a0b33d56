"""A Kafka topic and consumer group as a `Transport`."""

from collections import deque
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

from ..._bridge.bridge import Bridge
from ...actors.errors import ConfigurationError
from ...actors.wakeup import Wakeup
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedMessage, FailedStore, Failure
from ...messenger.serializer import Serializer
from ...messenger.transport import Transport, TransportStatistics, id_set
from ..dsn import Dsn
from .failed import FailedTopic
from .session import Session
from .settings import Settings


class KafkaTransport(Transport):
    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(serializer, settings.max_message_size)
        self.lease = settings.client["session_timeout_ms"] / 1000
        self.attributes = {
            "messaging.system": "kafka",
            "messaging.destination.name": settings.topic,
            **({"messaging.consumer.group.name": settings.group} if settings.group else {}),
        }
        self._bridge = bridge
        self._call = bridge.call
        self._recalled = Wakeup()
        self.session = bridge.call_now(
            Session, settings, lambda: bridge.post_back(self._recalled.set)
        )

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        if delay:
            raise ConfigurationError("Kafka cannot delay a message; send it without a delay")
        await self._call(self.session.publish, batch)

    async def prepare(self) -> None:
        await self._call(self.session.prepare)

    async def get(self, limit: int, max_bytes: int) -> Sequence[Delivery]:
        return await self._call(self.session.get, limit, max_bytes)

    async def wait(self, timeout: float) -> None:
        await self._call(self.session.wait)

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
        topic = self.session.failed
        offsets = await self._call(topic.find, None if ids is None else id_set(ids))
        store = _FailedStore(self._bridge, topic, offsets)
        yield store
        if store.changed:
            await self._call(topic.trim)


class _FailedStore(FailedStore):
    def __init__(self, bridge: Bridge, topic: FailedTopic, offsets: deque[int]) -> None:
        self._call = bridge.call
        self._topic = topic
        self._offsets = offsets
        self.changed = False

    async def next_page(self) -> Sequence[FailedMessage]:
        return await self._call(self._topic.read_page, self._offsets)

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        return await self._end(messages, requeue=True)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return await self._end(messages, requeue=False)

    async def _end(self, messages: Sequence[FailedMessage], requeue: bool) -> int:
        count = await self._call(self._topic.end, messages, requeue)
        self.changed |= count > 0
        return count


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with Bridge() as bridge:
        transport = KafkaTransport(bridge, settings, serializer)
        try:
            await bridge.call(transport.session.clients.start)
            yield transport
        finally:
            with trio.CancelScope(shield=True):  # each step of it has its own time limit
                await bridge.call(transport.session.stop)
