"""Keeping messages away from a quorum queue's delivery limit, at which the broker drops them.

Each connection that ends costs all its unacked messages one delivery, and AMQP does not tell the
limit. So a message is swapped for a stand-in as soon as it comes a second time, before the worker
starts anything that might kill it. A copy has no deliveries to its name.

During an alarm no copy can be made. The worker goes on, since that may be what ends the alarm. But
it sets a flag, and no later worker takes messages until it can make copies again.
"""

import asyncio

from ..._util.errors import ConfigurationError
from .connection import AlarmError
from .consumer import Consumer
from .copier import Copier
from .own_queues import OwnQueues
from .pool import ConnectionPool, Use
from .settings import Settings
from .subscriptions import Purpose
from .topology import Flag

_MAX_BATCH = 1000
#: A message must outlive a crash, and then a worker that could not copy it during an alarm.
_LOWEST_LIMIT = 2


def check_arguments(settings: Settings) -> None:
    for queue in settings.consumed:
        limit = settings.queues[queue].get("arguments", {}).get("x-delivery-limit", -1)
        if 0 <= limit < _LOWEST_LIMIT:
            raise ConfigurationError(
                f"with x-delivery-limit={limit}, RabbitMQ would drop messages of {queue!r} that a "
                f"worker had only prefetched when it died. Use a queue whose limit is at least "
                f"{_LOWEST_LIMIT}. To empty this one first, leave the argument out and set "
                "auto_setup=false"
            )


async def check_flag(own: OwnQueues, pool: ConnectionPool) -> None:
    """Before a connection consumes. It raises if that could use up a message's deliveries."""
    connection = await pool.for_queries()
    if own.is_quorum and await _flag(own).is_set(connection):
        try:
            await (await pool.get(Use.COPIES)).probe()
        except AlarmError as error:
            raise AlarmError(
                f"{error}. Until that is over, this worker leaves {own.queue!r} alone, because "
                "messages there could reach its delivery limit"
            ) from None
        await _flag(own).clear(connection)


class DeliveryLimitGuard:
    def __init__(self, consumer: Consumer, copier: Copier, pool: ConnectionPool) -> None:
        self._consumer = consumer
        self._copier = copier
        self._pool = pool
        self._swapping = asyncio.Lock()
        self._flagged: set[str] = set()

    async def swap_returned(self) -> None:
        """Returns once no message that came twice is in hand or next in line, or in an alarm."""
        consumer = self._consumer
        async with self._swapping:
            try:
                await self._swap_all()
            except AlarmError:
                for queue in {d.receipt.queue for d in consumer.returned} - self._flagged:
                    await _flag(consumer.own[queue]).set(await self._pool.for_queries())
                    self._flagged.add(queue)

    async def _swap_all(self) -> None:
        """Returned messages are at the head of their queue, so it reads on up to a fresh one."""
        consumer, size = self._consumer, 1
        while consumer.returned:
            consumer.returned[:] = [d for d in consumer.returned if consumer.holds(d)]
            self._pool.check_alarm(Use.COPIES)
            for queue in list(consumer.returning):
                if await consumer.subscriptions.count_ready(queue):
                    await consumer.pause([queue])
            batch = list(consumer.returned)
            # One without a subscription has been swapped meanwhile.
            await self._copier.refresh([d for d in batch if d.receipt.subscription])
            del consumer.returned[: len(batch)]
            self._flagged.clear()
            size = min(max(2 * size, len(batch)), _MAX_BATCH)
            for queue in consumer.returning - consumer.subscriptions.active.keys():
                if ready := await consumer.subscriptions.count_ready(queue):
                    await consumer.pull(Purpose.WORK, queue, queue, min(size, ready))


def _flag(own: OwnQueues) -> Flag:
    return Flag(f"{own.prefix}at-risk")
