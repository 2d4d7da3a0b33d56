"""Emptying a work queue, and those of its own that hold nothing but its messages.

The broker purges only what is ready in a queue, so all that a worker holds stays.
"""

from collections.abc import Iterable

from ..._util.logs import Logger
from . import topology
from .delays import DelayQueues
from .line import Line
from .methods import PurgeQueue
from .own_queues import OwnQueues

logger = Logger("nexus_trio.transports")


async def purge(line: Line, queues: Iterable[OwnQueues], delays: DelayQueues) -> int:
    """In the order that messages move, so that one which moves on is not missed."""
    count = 0
    for own in queues:
        await own.find_holdings(line)
        for name in *reversed(own.waits), *own.holdings:
            found = await topology.look(line, name)
            # What arrives in a living worker's holding queue stands in for a message in flight.
            if found is not None and (name in own.waits or not found.consumer_count):
                count += await _empty(line, name)
        count += await _empty(line, own.queue)
    if left := await delays.count(line):
        logger.warning(
            "%d message(s) that were sent with a delay stay: they are on their way to the "
            "exchange, and other queues may be bound to it. Purge again once they are due, or, if "
            "no other queue needs them, use `rabbitmqctl purge_queue` on %s, %s and so on",
            left, *delays.names[:2],
        )  # fmt: skip
    return count


async def _empty(line: Line, queue: str) -> int:
    count: int = (await line.request(PurgeQueue(0, queue))).message_count
    return count
