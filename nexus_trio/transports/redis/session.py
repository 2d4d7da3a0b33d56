"""All that one transport has on the asyncio thread."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import TransportError
from ...messenger.scans import Scan
from ...messenger.transport import TransportStatistics
from ..sends import Run
from .connection import Connection
from .consumer import Consumer
from .counting import Counting
from .link import Link, milliseconds
from .on_call import OnCall
from .permissions import SENDER, Permissions
from .primary import Primary
from .recovery import Recovery
from .replication import Replication
from .settings import Settings
from .state import RedisState
from .waiter import Waiter

logger = Logger("nexus_trio.transports")

_CLOSE_SECONDS = 1
# With one, a send would wait for the trip before its own. Each connects when it is first needed.
_SENDING_LINKS = 3


class Session:
    def __init__(self, settings: Settings, on_recall: Callable[[], None]) -> None:
        # Unique, or two workers would handle each other's messages. Others read the lease from it.
        self.name = name = (
            f"{settings.consumer_prefix}:{socket.gethostname()}:{os.getpid()}:"
            f"{secrets.token_hex(4)}:v2:nexus-trio:lease={milliseconds(settings.lease)}"
        )
        self._primary = Primary(settings)
        self.new_link = partial(Link, self._primary, settings, name)
        self.link = self.new_link()
        #: Apart from `link`, so that no ack or renewal waits for a send.
        self.sending_links = [self.new_link() for _ in range(_SENDING_LINKS)]
        self._deferring_link = self.new_link()
        self._deferring = asyncio.Lock()
        self.permissions = Permissions(settings)
        self.replication = Replication(settings, self._primary, self.permissions)
        self.state = RedisState(self.new_link, self.permissions, self.replication)
        self.recovery = Recovery(self.link, settings.lease)
        self.consumer = Consumer(
            self.link, self.recovery, self.permissions, settings.lease, on_recall
        )
        self.waiter = Waiter(self.link, self.new_link(), self.recovery, self.consumer)
        self.on_call = OnCall(self.link, self.permissions)
        self.counting = Counting(self.link, self.permissions)

    async def start(self) -> None:
        await self.replication.start(self.link)
        await self.recovery.start()

    async def stop(self) -> None:
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.consumer.leave()
        except (TransportError, TimeoutError) as error:
            cause = str(error) or "Redis does not answer"
            logger.warning("What is still held comes back when its lease ends: %s", cause)
        finally:
            self.replication.stop()
            await self.waiter.close()
            for link in (self.link, self._deferring_link, *self.sending_links, *self.state.links):
                await link.close()
            await self._primary.close()

    async def publish(self, link: Link, runs: Sequence[Run[bytes]]) -> None:
        await self.permissions.require(SENDER, link)
        while not await self.replication.run(link, "send", *send_arguments(runs)):
            pass  # delayed messages that are due go first

    async def confirm(self, written_on: Connection) -> None:
        """Return once the replicas of that connection's server have all that it has."""
        async with self._deferring:
            await self.replication.wait_for(written_on, self._deferring_link)

    async def defer(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """They stay ours until the replicas have their waits, so a failover cannot undo those.

        If one comes sooner, this raises, and the next call stores the waits on the new primary.
        """
        waiting = {d: d.attempts for d in deliveries if d.delay}
        if not (waiting and self.replication.is_needed):
            return await self.consumer.defer(deliveries)
        async with self._deferring:
            await self.consumer.record_attempts(waiting)
            began = time.monotonic()
            await self.replication.wait_for(self.link.connection, self._deferring_link)
        return await self.consumer.defer(deliveries, waited=time.monotonic() - began)

    async def statistics(self) -> TransportStatistics:
        return await self.counting.statistics(Scan())


def send_arguments(runs: Sequence[Run[bytes]]) -> list[bytes]:
    shape = msgspec.json.encode([(delay, len(messages)) for delay, messages in runs])
    return [shape, *(message for _, messages in runs for message in messages)]
