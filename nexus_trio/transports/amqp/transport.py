"""A RabbitMQ exchange and its queues as a `Transport`."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

import aiormq  # noqa: F401 (first, so that a missing extra is reported under this name)
import trio

from ..._bridge.bridge import Bridge
from ..._util.errors import ConfigurationError
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.failed import FailedStore
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.serializer import Serializer
from ...messenger.transport import Abilities, CountsByType, Transport, id_set
from ..bridged import BridgedFailedStore, BridgedTransport, open_bridged
from ..dsn import Dsn
from .failed import FailedReader
from .session import Session
from .settings import Settings


class AmqpTransport(BridgedTransport):
    session: Session
    abilities = Abilities(stores_waits=True, defers=True)

    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(bridge, serializer, settings.max_message_size)
        self.attributes = {
            "messaging.system": "rabbitmq",
            "messaging.destination.name": ",".join(settings.consumed),
        }
        self.subscriptions = [("rabbitmq", settings.vhost, queue) for queue in settings.consumed]
        self.lease = settings.lease
        self._settings = settings
        self.session = self._consumer = bridge.call_now(Session, settings, self._on_recall)

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        await self._call(self.session.sender.send, batch, delay)

    async def prepare(self) -> None:
        await self._call(self.session.prepare)

    async def defer(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(self.session.defer, deliveries)

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        await self._call(self.session.wait, timeout)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        raise _no_types()

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        raise _would_harm(
            "list messages",
            "see a worker's /running for what it runs, and `failed show` for what is parked",
        )

    async def check_purge(self) -> None:
        await self._call(self.session.check_purge)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        if type is not None:
            raise _no_types()
        await self._call(self.session.purge, on_removed)

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        wanted = None if ids is None else id_set(ids)
        session = self.session
        reader = self._bridge.call_now(
            FailedReader, self._settings, session.own.values(), session.pool, wanted
        )
        try:
            await self._call(reader.open)
            yield BridgedFailedStore(self._bridge, reader)
            await self._call(reader.finish)
        finally:
            with trio.CancelScope(shield=True):  # it has its own time limit
                await self._call(reader.close)


def _no_types() -> ConfigurationError:
    """One for both, since the command counts before it purges."""
    return _would_harm(
        "count or purge by type",
        "leave the type out, or be rid of one type by deploying a handler that does nothing",
    )


def _would_harm(what: str, instead: str) -> ConfigurationError:
    return ConfigurationError(
        f"RabbitMQ cannot {what} without harm: it shows a message only by delivering it, and one "
        "that is put back becomes a suspect in a crash and counts towards a quorum queue's "
        f"delivery limit; {instead}"
    )


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with open_bridged(lambda bridge: AmqpTransport(bridge, settings, serializer)) as opened:
        yield opened
