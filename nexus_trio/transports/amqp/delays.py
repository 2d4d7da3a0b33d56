"""Where a message that is sent with a delay waits: one queue for each power of two of seconds.

RabbitMQ expires only the head of a queue, so all messages in one queue must wait equally long. A
wait of 10.25 s passes through three of them, which its routing key `8s.2s.last` names:

    exchange 8s --> exchange 4s --> exchange 2s --> exchange 1s --> exchange last
        |              ^                |              ^                |
     queue 8s ---------+             queue 2s ---------+            queue last --> the exchange

An exchange gives a message to its own queue if the key names it, and otherwise to the next
exchange. The broker does all of this by its own clock, with no worker running. They are quorum
queues, since a classic one loses a dead letter if the next queue is full or is still starting.
"""

import asyncio
import math
import time

from ..._util.logs import Logger
from ...messenger.errors import MessageError
from . import messages, quorum, topology
from .connection import Connection, RefusedError
from .messages import Content, Publication
from .methods import BindQueue, DeclareExchange
from .settings import Settings

logger = Logger("nexus_trio.transports")

_PATTERN = "delay_%exchange_name%_%routing_key%_%delay%"
_LAST_SECONDS = 0.25
#: The queues' names and times, lowest first. RabbitMQ allows no queue more than ten years.
_STEPS = [("last", _LAST_SECONDS), *((f"{2**power}s", 2**power) for power in range(29))]
# A queue that someone has deleted is skipped, so messages come early until it is made again.
_DECLARE_AGAIN_SECONDS = 30
#: A broker takes connections before its quorum queues have leaders, and counts those as empty.
_ELECTION_SECONDS = 2


class DelayQueues:
    """Those of one exchange and routing key. They are made as delays first need them."""

    def __init__(self, settings: Settings) -> None:
        self._exchange = settings.exchange["name"]
        self._key = settings.exchange.get("default_publish_routing_key", "")
        # Symfony's pattern, so that a user's permissions cover them. Its own have a bare number.
        pattern = settings.delay.get("queue_name_pattern", _PATTERN)
        pattern += "_delay" if "%delay%" in pattern else "_%delay%_delay"
        for blank, value in ("%exchange_name%", self._exchange), ("%routing_key%", self._key):
            pattern = pattern.replace(blank, value)
        self.names = [topology.shortened(pattern.replace("%delay%", s), 255) for s, _ in _STEPS]
        self._new = quorum.NewQueues("{}.saved".format)
        self._declaring = asyncio.Lock()
        self._declared = 0
        self._declared_at = -math.inf
        self._are_in_use = False
        self._has_warned = False

    def publication(self, content: Content, delay: float) -> Publication:
        """After `set_up`. The route is rounded up, and the first queue is asked to make up for it.

        It does, unless a message that must stay longer is at its head.
        """
        seconds = _whole_seconds(delay)
        top = seconds.bit_length()
        path = [_STEPS[n][0] for n in range(top, -1, -1) if not n or seconds >> (n - 1) & 1]
        first_stay = _STEPS[top][1] - (seconds + _LAST_SECONDS - delay)
        return Publication(self.names[top], ".".join(path), messages.expiring(content, first_stay))

    async def set_up(self, connection: Connection, delay: float) -> None:
        """Declare all that `delay` needs, from the bottom, so that none leads nowhere."""
        if (needed := _whole_seconds(delay).bit_length() + 1) > len(_STEPS):
            raise MessageError("RabbitMQ can delay a message by 17 years at most")
        async with self._declaring:
            if time.monotonic() > self._declared_at + _DECLARE_AGAIN_SECONDS:
                self._declared, self._declared_at = 0, time.monotonic()
            for number in range(self._declared, needed):
                await self._declare(connection, number)
                self._declared = number + 1
            await self._new.wait_saved(connection, self.names[:needed])

    def forget_declared(self) -> None:
        """Declare them again before their next use."""
        self._declared = 0

    async def _declare(self, connection: Connection, number: int) -> None:
        name, (step, seconds) = self.names[number], _STEPS[number]
        if number:
            onward = {"alternate-exchange": self.names[number - 1]}
            arguments = quorum.dead_lettering(self.names[number - 1])
        else:
            onward, arguments = {}, quorum.dead_lettering(self._exchange, self._key)
        await self._new.declare(
            connection, name, {**arguments, "x-message-ttl": round(seconds * 1000)}
        )
        await connection.request(
            DeclareExchange(0, name, "topic", durable=True, arguments={**onward})
        )
        await connection.request(BindQueue(0, name, name, f"#.{step}.#"))

    async def count(self, connection: Connection) -> int:
        """From the top, as the messages move. AMQP cannot list queues, so it asks for each."""
        height = 0
        try:
            while (
                height < len(_STEPS)
                and await topology.find_queue(connection, self.names[height]) is not None
            ):
                height += 1
        except RefusedError as error:
            if not error.says("ACCESS_REFUSED"):  # from 4.2.6 on, looking needs a permission
                raise
            # It is no error, since most applications have no delay queues.
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "If messages were sent with a delay, they are not counted: this RabbitMQ user "
                    "needs the permission to read %s, %s and so on", *self.names[:2],
                )  # fmt: skip
        self._are_in_use = height > 0
        return await topology.count_all(connection, reversed(self.names[:height]))

    def unreliable_for(self, connection: Connection) -> float:
        """After `count`: for how long it may yet miss messages, if the broker has just started.

        AMQP does not tell that, but the broker is at least as old as a connection to it.
        """
        return max(0, _ELECTION_SECONDS - connection.age) if self._are_in_use else 0


def _whole_seconds(delay: float) -> int:
    return max(0, math.ceil(delay - _LAST_SECONDS))
