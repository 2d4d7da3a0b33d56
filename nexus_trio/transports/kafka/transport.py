"""A Kafka topic and consumer group as a `Transport`."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

import attrs

from ..._bridge.bridge import Bridge
from ..._util.errors import ConfigurationError
from ...kafka._callbacks import TokenProviderInTrio
from ...messenger.envelope import Outgoing
from ...messenger.failed import FailedStore
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.serializer import Serializer
from ...messenger.transport import Abilities, CountsByType, Transport, id_set
from ..bridged import BridgedFailedStore, BridgedTransport, open_bridged
from ..dsn import Dsn
from .failed import FailedPass
from .records import drafts_of
from .session import Session
from .settings import Settings


class KafkaTransport(BridgedTransport):
    session: Session
    abilities = Abilities(stores_waits=True, shares_work=False)

    def __init__(self, bridge: Bridge, settings: Settings, serializer: Serializer) -> None:
        super().__init__(bridge, serializer, settings.max_message_size)
        self.lease = settings.lease
        self.attributes = {
            "messaging.system": "kafka",
            "messaging.destination.name": settings.topic,
            **({"messaging.consumer.group.name": settings.group} if settings.group else {}),
        }
        self.subscriptions = [("kafka", settings.topic, settings.group or "")]
        settings = _with_tokens_from_trio(settings, bridge)
        self.session = self._consumer = bridge.call_now(Session, settings, self._on_recall)

    async def _publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        if delay:
            raise ConfigurationError("Kafka cannot delay a message; send it without a delay")
        await self._call(self.session.publish, drafts_of(batch))

    async def prepare(self) -> None:
        await self._call(self.session.prepare)

    async def wait(self, timeout: float, skip: Collection[str] = ()) -> None:
        await self._call(self.session.wait)

    def blocked_by(self) -> str | None:
        return self.session.blocked_by()

    async def oldest_age(self) -> float | None:
        return await self._call(self.session.oldest_age)

    async def _statistics_by_type(self, scan: Scan) -> CountsByType:
        return await self._call(self.session.backlog.statistics_by_type, scan)

    async def _purge(self, type: str | None, on_removed: OnRemoved) -> None:
        await self._call(self.session.purge, type, on_removed)

    def _states_to_peek(self) -> Sequence[QueueState]:
        return ["ready"]

    async def _peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> Sequence[QueuedMessage]:
        if state != "ready":
            raise ConfigurationError(
                f"Kafka has no {state} messages, since all that a group has not finished counts "
                "as ready; peek without a state, and see a worker's /running for what it runs"
            )
        return await self._call(self.session.backlog.peek, type, limit, max_bytes, scan)

    @asynccontextmanager
    async def open_failed(self, ids: Collection[str] | None = None) -> AsyncIterator[FailedStore]:
        topic = self.session.failed
        offsets = await self._call(topic.find, None if ids is None else id_set(ids))
        store = FailedPass(topic, offsets)
        yield BridgedFailedStore(self._bridge, store)
        if store.changed:
            await self._call(topic.trim)


def _with_tokens_from_trio(settings: Settings, bridge: Bridge) -> Settings:
    option = "sasl_oauth_token_provider"
    if settings.client.get(option) is None:
        return settings
    try:
        provider = TokenProviderInTrio(bridge, settings.client[option])
    except ValueError as error:
        raise ConfigurationError(f"kafka://: {error}") from None
    return attrs.evolve(settings, client={**settings.client, option: provider})


@asynccontextmanager
async def connect(dsn: Dsn, serializer: Serializer) -> AsyncIterator[Transport]:
    settings = Settings.from_dsn(dsn)
    async with open_bridged(lambda bridge: KafkaTransport(bridge, settings, serializer)) as opened:
        yield opened
