"""A Redis stream and consumer group as a `Transport`."""

import time
from collections.abc import AsyncIterator, Awaitable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial

import trio

from ..._bridge.bridge import Bridge
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedStore
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.sends import ids_of, stamped
from ...messenger.serializer import Serializer
from ...messenger.transport import (
    Abilities,
    CountsByType,
    InTrio,
    Transport,
    TransportStatistics,
    id_set,
)
from ..bridged import BridgedFailedStore, BridgedState, BridgedTransport, open_bridged
from ..dsn import Dsn
from ..sends import Run, SendQueue
from . import wire
from .connection import UPLOAD_BYTES
from .failed import FailedStream
from .link import BATCH, Link, milliseconds
from .permissions import FAILED
from .session import Session
from .settings import Settings
from .shortcut import MAX_BYTES, Outcome, Shortcut


class RedisTransport(BridgedTransport):
    abilities = Abilities(stores_waits=True, defers=True, keeps_order=True, skips_types=True)
    session: Session

    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(bridge, serializer, settings.max_message_size)
        self.lease = settings.lease
        self.attributes = {
            "messaging.system": "redis",
            "messaging.destination.name": settings.stream,
            "messaging.consumer.group.name": settings.group,
        }
        self.subscriptions = [("redis", str(settings.database), settings.stream, settings.group)]
        self.session = bridge.call_now(Session, settings, self._on_recall)
        self._consumer = self.session.consumer
        self.state = BridgedState(bridge, self.session.state)
        self._sends = SendQueue[bytes](BATCH, UPLOAD_BYTES)
        self.shortcut = Shortcut(settings, self.session)

    def sending(self) -> AbstractAsyncContextManager[None]:
        async def write(link: Link, runs: list[Run[bytes]]) -> None:
            await self._call(self.session.publish, link, runs)

        return self._sends.serving(*(partial(write, link) for link in self.session.sending_links))

    def _publish(self, batch: Sequence[Outgoing], delay: float) -> Awaitable[None]:
        if self.shortcut.has_abandoned:
            return self._publish_after_abandoned(batch, delay)
        return self._sends.send(wire.encode_all(batch, delayed=delay > 0), milliseconds(delay))

    async def _publish_after_abandoned(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self.shortcut.wait_for_abandoned()
        await self._publish(batch, delay)

    def publish_blocking(
        self, batch: Sequence[Outgoing], delay: float, deadline: float, in_trio: InTrio
    ) -> list[str] | None:
        # It must not overtake a send that was given up on, and is still on its way.
        if not (self._sends.is_idle and len(batch) <= BATCH):
            return None
        if sum(len(each.body or b"") for each in batch) > MAX_BYTES:
            return None
        if (guide := self.shortcut.open(deadline)) is None:
            return None
        with self._sending(batch):
            messages = wire.encode_all(batch := stamped(batch), delayed=delay > 0)
            began = time.monotonic()
            try:
                outcome = self.shortcut.send(messages, milliseconds(delay), deadline)
            except TimeoutError:
                primary = self.session.link.primary
                self._bridge.post(partial(primary.note_silence, guide, time.monotonic() - began))
                raise primary.error("no answer in time; the message may still arrive") from None
            if outcome is Outcome.UNSENT:
                in_trio(partial(self._publish, batch, delay))
            elif outcome is Outcome.UNCONFIRMED:
                in_trio(partial(self._call, self.session.confirm, guide))
        return ids_of(batch)

    async def prepare(self) -> None:
        await self.get(0, 0)

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        return await self._call(self.session.consumer.get, limit, max_bytes, list(skip))

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        await self._call(self.session.waiter.wait, timeout, list(skip))

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.defer, deliveries)

    async def oldest_age(self) -> float:
        return await self._call(self.session.on_call.oldest_age)

    async def _statistics(self, scan: Scan) -> TransportStatistics:
        return await self._call(self.session.counting.statistics, scan)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        return await self._call(self.session.on_call.statistics_by_type, scan)

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        return await self._call(self.session.on_call.peek, state, type, limit, max_bytes, scan)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await self._call(self.session.on_call.purge, type, on_removed)

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        session = self.session
        link = session.new_link()  # its own, since it waits for replicas
        stream = FailedStream(link, session.replication, None if ids is None else id_set(ids))
        try:
            await self._call(session.permissions.require, FAILED, link)
            await self._call(stream.begin)
            yield BridgedFailedStore(self._bridge, stream)
        finally:
            with trio.CancelScope(shield=True):
                await self._call(link.close)


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with open_bridged(lambda bridge: RedisTransport(bridge, settings, serializer)) as opened:
        assert isinstance(opened, RedisTransport)
        with closing(opened.shortcut):
            async with opened.sending():
                yield opened
