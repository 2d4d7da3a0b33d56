"""All that one transport has on the asyncio thread."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from ..._util.errors import NexusError
from ..._util.logs import Logger
from ...messenger.transport import TransportStatistics
from ..sends import Run
from . import batch
from .consumer import Consumer
from .installation import SENDER, STATS, Installation
from .link import Link
from .settings import Settings
from .state import PostgresqlState

logger = Logger("nexus_trio.transports")

_CLOSE_SECONDS = 1
_NOTIFY_SECONDS = 0.002

# Each condition on the state matches an index, which has all that the count needs.
_STATISTICS = """
    SELECT count(*) FILTER (WHERE due <= now()) + (
            SELECT count(*) FROM {0}.nexus_messages
            WHERE queue = %s AND state IN ('new', 'next', 'behind', 'returned')),
        count(*) FILTER (WHERE state = 'delayed' AND due > now()),
        count(*) FILTER (WHERE state = 'leased' AND due > now()),
        (SELECT count(*) FROM {0}.nexus_failed WHERE queue = %s)
    FROM {0}.nexus_messages WHERE queue = %s AND state IN ('delayed', 'leased')"""


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.installation = Installation(settings)
        self.consumer = Consumer(settings, self.installation)
        self._sending_link = Link(settings, self.installation.greet)
        #: For counting and for the failed store, which can be slow.
        self.operator_link = Link(settings, self.installation.greet)
        self.state = PostgresqlState(
            self._sending_link, self.installation, settings.queue, self.consumer.fetcher.announce
        )
        self._notifying: asyncio.Task[None] | None = None
        self._owes_notification = False

    @property
    def address(self) -> batch.Address:
        """For `send_call` on a connection of the user's."""
        installation = self.installation
        return batch.Address(installation.schema, self._settings.queue, installation.identity)

    async def start(self) -> None:
        await self._sending_link.rows("SELECT 1", ())

    async def stop(self) -> None:
        fetching_link = self.consumer.fetcher.link
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.consumer.fetcher.stop()
        except (NexusError, TimeoutError) as error:
            cause = str(error) or "PostgreSQL does not answer"
            logger.warning("What is still held comes back when its lease ends: %s", cause)
        finally:
            if self._notifying is not None:
                self._notifying.cancel()
            for link in (fetching_link, self.consumer.link, self._sending_link, self.operator_link):
                await link.close()

    async def publish(self, runs: Sequence[Run[batch.Row]]) -> None:
        await self.installation.require(SENDER, self._sending_link)
        address = batch.Address(self.installation.schema, self._settings.queue)
        values = batch.parameters(address, [(delay / 1000, rows) for delay, rows in runs])
        query, size = batch.statement(address), len(values[1]) + len(values[2])
        [(notified,)] = await self._sending_link.rows(query, values, size=size)
        self.consumer.fetcher.announce()
        self._owes_notification = not notified
        if not notified and (self._notifying is None or self._notifying.done()):
            self._notifying = asyncio.create_task(self._notify())

    async def statistics(self) -> TransportStatistics:
        await self.installation.require(STATS, self.operator_link)
        query = _STATISTICS.format(self.installation.prefix)
        return TransportStatistics(
            *await self.operator_link.call(query, [self._settings.queue] * 3)
        )

    async def _notify(self) -> None:
        """For sends that could not notify, as while a user's transaction has the right to."""
        query = f"SELECT pg_notify({self.installation.prefix}.nexus_channel(%s), '')"
        while self._owes_notification:
            self._owes_notification = False
            with suppress(NexusError):  # workers also poll
                await self._sending_link.rows(query, [self._settings.queue])
            await asyncio.sleep(_NOTIFY_SECONDS)
