"""A queue in PostgreSQL as a `Transport`."""

import math
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from ..._bridge.bridge import Bridge
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedStore
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.serializer import Serializer
from ...messenger.transport import Abilities, CountsByType, Transport, id_set
from ..bridged import BridgedFailedStore, BridgedState, BridgedTransport, open_bridged
from ..commits import COMMIT_BYTES, COMMIT_MESSAGES
from ..dsn import Dsn
from ..sends import SendQueue
from .batch import Address, Row, rows, storable_delay
from .failed import FailedTable
from .fetcher import MAX_FETCH
from .on_call import OnCall
from .session import Session
from .settings import Settings
from .table import PostgresqlTable


class PostgresqlTransport(BridgedTransport):
    abilities = Abilities(
        stores_waits=True, defers=True, keeps_order=True, skips_types=True, max_fetch=MAX_FETCH
    )
    session: Session

    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(bridge, serializer, settings.max_message_size)
        self.lease = settings.redeliver_timeout
        self.attributes = {
            "messaging.system": "postgresql",
            "messaging.destination.name": settings.queue,
        }
        self.session = bridge.call_now(Session, settings)
        self._consumer = self.session.consumer
        self.state = BridgedState(bridge, self.session.state)
        self._on_call = OnCall(
            self.session.operator_link, self.session.installation, settings.queue
        )
        self._sends = SendQueue[Row](COMMIT_MESSAGES, COMMIT_BYTES)

    @property
    def address(self) -> Address:
        """What `send_call` needs to send to this queue on another connection."""
        return self.session.address

    def table(self) -> PostgresqlTable:
        return PostgresqlTable(self.address, self.attributes, self.max_message_size)

    def sending(self) -> AbstractAsyncContextManager[None]:
        return self._sends.serving(lambda runs: self._call(self.session.publish, runs))

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._sends.send(rows(batch), math.ceil(storable_delay(delay) * 1000))

    async def prepare(self) -> None:
        await self.get(0, 0)

    async def get(
        self, limit: int, max_bytes: int, skip: Collection[str] = ()
    ) -> Sequence[Delivery]:
        return await self._call(self.session.consumer.get, limit, max_bytes, list(skip))

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        await self._call(self.session.consumer.fetcher.wait, timeout, list(skip))

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.consumer.defer, deliveries)

    async def oldest_age(self) -> float:
        return await self._call(self._on_call.oldest_age)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        return await self._call(self._on_call.statistics_by_type)

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        return await self._call(self._on_call.peek, state, type, limit, max_bytes)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await self._call(self._on_call.purge, type, on_removed)

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        session, chosen = self.session, None if ids is None else id_set(ids)
        table = FailedTable(session.operator_link, session.installation, self.address.queue, chosen)
        await self._call(table.begin)
        yield BridgedFailedStore(self._bridge, table)


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    make = partial(PostgresqlTransport, settings=Settings.from_dsn(dsn), serializer=serializer)
    async with open_bridged(make) as opened:
        assert isinstance(opened, PostgresqlTransport)
        # By the server's names, which a DSN may leave out and a pooler may change.
        found, queue = opened.session.installation, opened.address.queue
        opened.subscriptions = [("postgresql", found.database, found.schema, queue)]
        async with opened.sending():
            yield opened
