"""Emptying a work queue, and those of its own that hold nothing but its messages.

The broker purges what is ready in a queue in one step, for which that queue's senders wait. That
takes a classic queue a second for a million messages, so a long one is consumed in steps instead,
up to its count at the start.

That count shows where the new messages begin only while nobody else consumes. To look at a new
message would make it a suspect, and let a worker overtake it. So beside a worker it is refused.
"""

import asyncio
import time
from collections.abc import Collection

from pamqp.commands import Basic

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.queued import OnRemoved
from . import messages, topology
from .connection import Connection
from .delays import DelayQueues
from .messages import Content
from .methods import Consume, PurgeQueue
from .own_queues import OwnQueues
from .settings import Settings

logger = Logger("nexus_trio.transports")

#: The broker purges a classic queue of this length in about 60 ms. Senders may wait for 200 ms,
#: which leaves room for a slower broker.
_SHORT_MESSAGES = 50_000
_STEP_MESSAGES = 1000
_TAG = "purge"


async def length_for_steps(connection: Connection, queue: str) -> int:
    """0 if the broker may purge it in one step. It raises if neither way is harmless."""
    found = await topology.find_queue(connection, queue)
    if found is None or (length := found.message_count or 0) <= _SHORT_MESSAGES:
        return 0
    if await topology.is_quorum(connection, queue):
        return 0
    if found.consumer_count:
        raise ConfigurationError(
            f"RabbitMQ cannot purge {queue!r} without holding up its senders: it is a classic "
            f"queue with {length:,} messages, and workers consume it; {_ways_out(queue)}"
        )
    return length


def _ways_out(queue: str) -> str:
    return (
        "stop the workers first and purge again, or, if the senders may pause for about a second "
        f"for each million messages, use `rabbitmqctl purge_queue` on {queue!r}"
    )


class Purge:
    """It has a connection of its own, so whatever it has taken and not removed goes back."""

    def __init__(self, settings: Settings, delays: DelayQueues, on_removed: OnRemoved) -> None:
        self._connection = Connection(settings, self._on_method)
        self._delays = delays
        self._began = time.time()
        self._on_removed = on_removed
        #: By delivery tag: whether each message of this step was sent after the purge began.
        self._step: dict[int, bool] = {}
        self._step_size = 0
        self._step_full: asyncio.Future[None] = asyncio.Future()
        self._has_kept_any = False

    async def run(self, queues: Collection[OwnQueues]) -> None:
        await self._connection.open()
        try:
            lengths = {}
            for own in queues:  # in the order that messages move, so that none is missed
                await self._empty_own(own)
                if length := await length_for_steps(self._connection, own.queue):
                    lengths[own.queue] = length
                else:
                    await self._empty(own.queue)
            for queue, length in lengths.items():
                await self._empty_in_steps(queue, length)
            await self._warn_of_delays()
        finally:
            await self._connection.close()

    async def _empty(self, queue: str) -> None:
        answer = await self._connection.request(PurgeQueue(0, queue))
        self._on_removed(answer.message_count)

    async def _empty_own(self, own: OwnQueues) -> None:
        await own.find_holdings(self._connection)
        for name in *reversed(own.waits), *own.holdings:
            found = await topology.find_queue(self._connection, name)
            # What arrives in a living worker's holding queue stands in for a message in flight.
            if found is not None and (name in own.waits or not found.consumer_count):
                await self._empty(name)

    async def _empty_in_steps(self, queue: str, left: int) -> None:
        """Expiry and priorities can bring a new message forward, so its time is checked too."""
        while left:
            found = await topology.find_queue(self._connection, queue)
            if found is None or not found.message_count:
                return
            if found.consumer_count:
                raise self._connection.error(
                    f"a worker began to consume {queue!r}, so the purge has stopped; "
                    f"{_ways_out(queue)}"
                )
            step = await self._take(queue, min(left, found.message_count, _STEP_MESSAGES))
            old = [tag for tag, is_new in step.items() if not is_new]
            self._has_kept_any |= len(old) < len(step)
            await self._remove(old)
            left -= len(old)
            if not old or old[-1] != max(step):
                return

    async def _take(self, queue: str, count: int) -> dict[int, bool]:
        self._step, self._step_size, self._step_full = {}, count, asyncio.Future()
        await self._connection.call(Basic.Qos(prefetch_count=count))
        await self._connection.call(Consume(0, queue, _TAG))
        await self._connection.wait_once(self._step_full)
        await self._connection.call(Basic.Cancel(_TAG))
        return self._step

    async def _remove(self, tags: list[int]) -> None:
        if tags and not self._has_kept_any:
            self._connection.send([Basic.Ack(tags[-1], multiple=True)])
        else:
            self._connection.send(map(Basic.Ack, tags))
        await self._connection.call(Basic.Qos())  # its answer shows that they are read
        self._on_removed(len(tags))

    def _on_method(self, method: int, arguments: bytes, content: Content) -> None:
        if method == Basic.Deliver.index:
            tag = int.from_bytes(arguments[1 + len(_TAG) :][:8])
            self._step[tag] = (messages.read("", content)[0].sent_at or 0) > self._began
            if len(self._step) == self._step_size:
                self._step_full.set_result(None)

    async def _warn_of_delays(self) -> None:
        if left := await self._delays.count(self._connection):
            logger.warning(
                "%d message(s) that were sent with a delay stay: they are on their way to the "
                "exchange, and other queues may be bound to it. Purge again once they are due, or, "
                "if no other queue needs them, use `rabbitmqctl purge_queue` on %s, %s and so on",
                left, *self._delays.names[:2],
            )  # fmt: skip
