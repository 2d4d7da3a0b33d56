"""Doing without those of our own quorum queues that do not answer.

Each queue has its own majority, so in a cluster one can be stuck while the work queue is well. A
call to it holds up its whole channel, until the time limit ends the connection. So a queue that has
done that once is left alone, until it has answered on a connection that holds nothing.
"""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from pamqp.commands import Basic

from ...messenger.errors import TransportError
from .connection import Connection, RefusedError
from .methods import Consume
from .own_queues import OwnQueues
from .pool import ConnectionPool


class SilentQueues:
    def __init__(self, own: Collection[OwnQueues]) -> None:
        self._own = own
        self._names: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @contextmanager
    def watching(self, connection: Connection, *names: str) -> Iterator[None]:
        """Goes around calls to these queues. If the node was to blame, the next probe shows it."""
        was_alive = connection.alive
        try:
            yield
        finally:
            if was_alive and connection.went_unanswered:
                prefixes = tuple(own.prefix for own in self._own if own.is_quorum)
                self._names.update(name for name in names if name.startswith(prefixes))

    async def probe(self, pool: ConnectionPool) -> None:
        """Raises if one is still silent."""
        probes = [self._probe(pool, name) for name in sorted(self._names)]
        for error in await asyncio.gather(*probes, return_exceptions=True):
            if error is not None:
                raise error

    async def _probe(self, pool: ConnectionPool, name: str) -> None:
        """Only a consumer needs the majority. At this priority it takes nothing from an owner."""
        async with pool.open_extra() as connection:
            await connection.request(Basic.Qos(prefetch_count=1))
            try:
                with suppress(RefusedError):  # that is an answer too
                    await connection.request(Consume(0, name, arguments={"x-priority": -1}))
            except TransportError:
                raise connection.error(f"the queue {name!r} does not answer") from None
        self._names.discard(name)
