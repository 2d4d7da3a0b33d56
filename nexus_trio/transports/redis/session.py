"""All that one transport has on the asyncio thread."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence

from ..._util.logs import Logger
from ...messenger.envelope import Outgoing
from ...messenger.errors import TransportError
from ...messenger.transport import TransportStatistics
from . import wire
from .consumer import BATCH, Consumer
from .link import Link, milliseconds
from .recovery import Recovery
from .settings import Settings
from .waiter import Waiter

logger = Logger("nexus_trio.transports")

_CLOSE_SECONDS = 1
_BATCH_BYTES = 4 * 2**20


class Session:
    def __init__(self, settings: Settings) -> None:
        # Unique, or two workers would handle each other's messages. Others read the lease from it.
        self.name = name = (
            f"{settings.consumer_prefix}:{socket.gethostname()}:{os.getpid()}:"
            f"{secrets.token_hex(4)}:v2:nexus-trio:lease={milliseconds(settings.lease)}"
        )
        self.link = Link(settings, name)
        self.recovery = Recovery(self.link, settings.lease)
        self.consumer = Consumer(self.link, self.recovery)
        self.waiter = Waiter(self.link, Link(settings, name), self.recovery)
        self._failed_mark, self._failed_count = b"", 0

    async def start(self) -> None:
        await self.recovery.start()

    async def stop(self) -> None:
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.consumer.leave()
        except (TransportError, TimeoutError) as error:
            cause = str(error) or "Redis does not answer"
            logger.warning("What is still held comes back when its lease ends: %s", cause)
        finally:
            await self.waiter.close()
            await self.link.close()

    async def publish(self, batch: Sequence[Outgoing], delay: float) -> None:
        # Equal members of a sorted set would become one. These also sort in the order of sending.
        stamp = f"{time.time_ns():x}.{secrets.token_hex(6)}"
        messages = [
            wire.encode(message, f"{stamp}.{number:010}" if delay else None)
            for number, message in enumerate(batch)
        ]
        for part in _parts(messages):
            while not await self.link.run("send", milliseconds(delay), *part):
                pass  # delayed messages that are due go first

    async def statistics(self) -> TransportStatistics:
        ready, delayed, in_flight, mark, uncounted = await self.link.run("statistics")
        for key, after in uncounted:
            ready += await self._count(key, after)
        if mark != self._failed_mark:  # groups share that stream, so counting means reading it
            self._failed_count = await self._count(self.link.failed, b"0-0")
            self._failed_mark = mark
        return TransportStatistics(ready, delayed, in_flight, self._failed_count)

    async def _count(self, key: str | bytes, after: bytes) -> int:
        total = 0
        while after:
            count, after = await self.link.run("count", key, after)
            total += count
        return total


def _parts(messages: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    start = size = 0
    for end, message in enumerate(messages, 1):
        size += len(message)
        if end - start == BATCH or size >= _BATCH_BYTES or end == len(messages):
            yield messages[start:end]
            start, size = end, 0
