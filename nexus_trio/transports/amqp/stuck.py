"""Doing without those of our own quorum queues that are stuck.

Each queue has its own majority, so in a cluster some can be stuck while the work queue is well. A
call to such a queue holds up its whole channel, and ends the connection sooner or later. So a queue
that may be stuck is left alone, until it has answered on a connection that holds nothing.
"""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from pamqp.commands import Basic

from ...messenger.errors import TransportError
from .connection import Connection, RefusedError
from .methods import Consume
from .own_queues import OwnQueues
from .pool import ConnectionPool


class StuckQueues:
    def __init__(self, own: Collection[OwnQueues], pool: ConnectionPool) -> None:
        self._own = own
        self._pool = pool
        self._names: set[str] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    @contextmanager
    def guarding(self, connection: Connection, names: Collection[str]) -> Iterator[None]:
        """Goes around a call to these queues. It refuses if one is stuck, and notes if one is."""
        if stuck := self._names.intersection(names):
            raise _error(connection, stuck)
        was_alive = connection.alive
        try:
            yield
        finally:
            if was_alive:
                self._doubt(names if connection.went_unanswered else _blamed(connection, names))

    async def check_all(self) -> None:
        """After an outage, when several may be stuck. To find each by a call would take long.

        The last holding queue is a spare. A probe would look like its use, and have another made.
        """
        for own in self._own:
            self._doubt([*own.waits, *own.holdings[:-1]])
        with suppress(TransportError):  # the next probe reports it
            await self.probe()

    async def probe(self) -> None:
        """Clear those that answer, and raise if others are left."""
        names = set(self._names)
        while names:
            async with self._pool.open_extra() as connection:
                await asyncio.gather(*(self._probe(connection, name) for name in names))
            if not self._names:
                return
            # Over a queue that is down, the broker ends the connection before the others answer.
            blamed = _blamed(connection, names)
            if not (blamed and (names := names & self._names - blamed)):
                raise _error(connection, self._names)

    async def _probe(self, connection: Connection, name: str) -> None:
        """A count needs no majority, so it subscribes, at a priority that leaves an owner all."""
        subscribe = Consume(0, name, arguments={"x-priority": -1})
        with suppress(TransportError):
            with suppress(RefusedError):  # that is an answer too
                await connection.try_out(Basic.Qos(prefetch_count=1), subscribe)
            self._names.discard(name)

    def _doubt(self, names: Iterable[str]) -> None:
        prefixes = tuple(own.prefix for own in self._own if own.is_quorum)
        self._names.update(name for name in names if name.startswith(prefixes))


def _blamed(connection: Connection, names: Iterable[str]) -> set[str]:
    return {name for name in names if f"'{name}'" in connection.end_reason}


def _error(connection: Connection, names: Iterable[str]) -> TransportError:
    return connection.error(f"these queues do not answer: {', '.join(sorted(names))}")
