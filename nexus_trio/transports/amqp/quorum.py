"""The quorum queues in which retries and stand-ins wait, and making them safely.

RabbitMQ confirms messages for a new quorum queue before it has saved the queue's name, and a crash
in between loses them. So nothing is sent to one until it is old enough. AMQP does not tell a
queue's age, so whoever has waited leaves a mark, an unbound exchange, and nobody waits again.
"""

import asyncio
from collections.abc import Collection
from typing import Any

import aiormq

from . import topology
from .line import Line

#: The broker saves a name within a second. The rest is for a broker that is busy.
SAVE_SECONDS = 1.5


def dead_lettering(seconds: float, exchange: str, key: str | None = None) -> dict[str, Any]:
    """The arguments of a queue that passes its messages on after `seconds`.

    Only a quorum queue keeps a dead letter until the next queue has it. A classic one loses it if
    that queue is full, or is still starting after a crash of the broker.
    """
    return {
        "x-queue-type": "quorum",
        "x-message-ttl": round(seconds * 1000),
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # which that strategy requires
        "x-dead-letter-exchange": exchange,
        **({} if key is None else {"x-dead-letter-routing-key": key}),
    }


async def declare(line: Line, queue: str, arguments: dict[str, Any]) -> None:
    """Call `wait_saved` before sending to it."""
    is_new = await topology.look(line, queue) is None
    async with line.side_channel() as channel:
        if is_new:  # one of that name may have been deleted
            await channel.exchange_delete(_mark(queue))
        await channel.queue_declare(queue, durable=True, arguments=arguments)


async def wait_saved(line: Line, queues: Collection[str]) -> None:
    """`line` must be the one that declared them: that it lives shows that the broker did too."""
    if young := [queue for queue in queues if not await line.ask(_is_marked(line, queue))]:
        await asyncio.sleep(SAVE_SECONDS)
        await line.ask(_leave_marks(line, young))


async def _is_marked(line: Line, queue: str) -> bool:
    async with line.side_channel() as channel:
        try:
            await channel.exchange_declare(_mark(queue), passive=True)
        except aiormq.ChannelNotFoundEntity:
            return False
    return True


async def _leave_marks(line: Line, queues: Collection[str]) -> None:
    async with line.side_channel() as channel:
        for queue in queues:
            await channel.exchange_declare(_mark(queue), durable=True, internal=True)


def _mark(queue: str) -> str:
    return topology.exchange_name(f"{queue}.saved")
