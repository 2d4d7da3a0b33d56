"""Making quorum queues safely.

RabbitMQ confirms messages for a new quorum queue before it has saved the queue's name, and a crash
in between loses them. So nothing is sent to one until it is old enough. AMQP does not tell a
queue's age, so whoever knows that it is old enough sets a flag, and nobody waits again.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from . import topology
from .connection import Connection
from .methods import DeclareQueue

#: The broker saves a name within a second. The rest is for a broker that is busy.
SAVE_SECONDS = 1.5
#: How long a quorum queue is given to store the last acks, which closing would otherwise drop.
LAST_ACKS_SECONDS = 0.25

#: With no limit at all, RabbitMQ 4.0 to 4.2 would put a returned message at the end of its queue.
ARGUMENTS = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


def dead_lettering(exchange: str, key: str | None = None) -> dict[str, Any]:
    """The arguments of a queue that keeps a dead letter until the next queue has it."""
    return {
        **ARGUMENTS,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # which that strategy requires
        "x-dead-letter-exchange": exchange,
        **({} if key is None else {"x-dead-letter-routing-key": key}),
    }


class NewQueues:
    """Those that we have declared, and may not send to yet. `flag_name` names a queue's flag."""

    def __init__(self, flag_name: Callable[[str], str]) -> None:
        self._flag_name = flag_name
        self._seen: dict[str, tuple[Connection, float]] = {}
        self._saved: set[str] = set()

    async def declare(self, connection: Connection, queue: str, arguments: dict[str, Any]) -> None:
        """One that exists is left as it is."""
        if await topology.find_queue(connection, queue) is None:
            self._saved.discard(queue)
            self._seen.pop(queue, None)
            await self._flag(queue).clear(connection)  # one of that name may have been deleted
            await connection.request(DeclareQueue(0, queue, durable=True, arguments=arguments))
        self._age(connection, queue)

    async def wait_saved(self, connection: Connection, queues: Iterable[str]) -> None:
        ages = {queue: self._age(connection, queue) for queue in queues if queue not in self._saved}
        if young := [queue for queue in ages if not await self._flag(queue).is_set(connection)]:
            await asyncio.sleep(SAVE_SECONDS - min(ages[queue] for queue in young))
            for queue in young:
                await self._flag(queue).set(connection)
        self._saved.update(ages)

    def _age(self, connection: Connection, queue: str) -> float:
        """As far as one connection has seen: that it lives shows that the broker did too."""
        if queue not in self._seen or self._seen[queue][0] is not connection:
            self._seen[queue] = connection, time.monotonic()
        return time.monotonic() - self._seen[queue][1]

    def _flag(self, queue: str) -> topology.Flag:
        return topology.Flag(self._flag_name(queue))
