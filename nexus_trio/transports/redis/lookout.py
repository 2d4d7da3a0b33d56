"""Waiting for news. It leases nothing, so giving up on it loses nothing."""

import asyncio

from ...messenger.errors import TransportError
from .link import Link, milliseconds

# Redis announces new entries only. Hand-backs, expired leases and delays must be looked for.
_LONGEST_BLOCK = 1


class Lookout:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._watching: asyncio.Task[TransportError | None] | None = None

    async def wait(self, interval: float) -> None:
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(min(interval, _LONGEST_BLOCK)))
        # Cancelling a blocked read would cost the connection, so it stays for the next wait.
        if error := await asyncio.shield(self._watching):
            raise error

    async def close(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
        await self._link.close()

    async def _watch(self, interval: float) -> TransportError | None:
        link = self._link
        try:
            while quiet := await link.run("peek", max(1, milliseconds(interval))):
                block, *after = quiet
                streams = ("STREAMS", link.stream, link.requeued, *after)
                if await link.call("XREAD", "COUNT", 1, "BLOCK", block, *streams, blocks=interval):
                    break
        except TransportError as error:
            return error  # not raised, since nobody may be waiting any more
        return None
