"""Doing without those of our own quorum queues that are stuck.

Each queue has its own majority, so in a cluster some can be stuck while the work queue is well. A
call to such a queue holds up its whole channel, and ends the connection sooner or later. So a queue
that is stuck is left alone, until it has answered on a connection that holds nothing.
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
        """Goes around a call to these queues. It is refused if one is known to be stuck."""
        if stuck := self._names.intersection(names):
            raise _error(stuck)
        was_alive = connection.alive
        try:
            yield
        finally:
            if was_alive and not connection.alive:
                ours = tuple(own.prefix for own in self._own if own.is_quorum)
                self._names |= _blamed(connection, [n for n in names if n.startswith(ours)])

    async def check_all(self) -> None:
        """After an outage, when several may be stuck. To find each by a call would take long.

        The last holding queue is a spare. A probe would look like its use, and have another made.
        """
        quorum = [own for own in self._own if own.is_quorum]
        with suppress(TransportError):  # if that lasts, the consumer meets it too
            await self._check([name for own in quorum for name in (*own.waits, *own.holdings[:-1])])

    async def check_stuck(self) -> None:
        """Raises if some still are."""
        await self._check(sorted(self._names))
        if self._names:
            raise _error(self._names)

    async def _check(self, names: list[str]) -> None:
        while names:
            async with self._pool.open_extra() as connection:
                size = connection.spare_channels
                batch, names = names[:size], names[size:]
                answers = await asyncio.gather(*(self._probe(connection, name) for name in batch))
            # Over a queue that is down, the broker ends the connection before the others answer.
            unknown = [name for name, answered in zip(batch, answers, strict=True) if not answered]
            self._names.update(stuck := _blamed(connection, unknown))
            if unknown and not stuck:
                raise connection.error(connection.end_reason)
            names += [name for name in unknown if name not in stuck]

    async def _probe(self, connection: Connection, name: str) -> bool:
        """A count needs no majority, so it subscribes, at a priority that leaves an owner all."""
        subscribe = Consume(0, name, arguments={"x-priority": -1})
        try:
            with suppress(RefusedError):  # that is an answer too
                await connection.try_out(Basic.Qos(prefetch_count=1), subscribe)
        except TransportError:
            return False
        self._names.discard(name)
        return True


def _blamed(connection: Connection, names: Iterable[str]) -> set[str]:
    """Those of a call's queues that its connection has ended over."""
    reason = connection.end_reason
    return {name for name in names if connection.went_unanswered or f"'{name}'" in reason}


def _error(names: Iterable[str]) -> TransportError:
    return TransportError(f"these RabbitMQ queues do not answer: {', '.join(sorted(names))}")
