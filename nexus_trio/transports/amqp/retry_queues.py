"""Where a deferred retry waits: one queue for each power of two of seconds.

RabbitMQ expires only the head of a queue, so all messages in one queue must wait equally long. A
wait of 10.25 s passes through three of them, which its routing key `8s.2s.last` names:

    exchange 8s --> exchange 4s --> exchange 2s --> exchange 1s --> exchange last
        |              ^                |              ^                |
     queue 8s ---------+             queue 2s ---------+            queue last --> the work queue

An exchange gives a message to its own queue if the key names it, and otherwise to the next
exchange. The broker does all of this by its own clock, with no worker running.
"""

import math
import time

import aiormq

from . import dead_letters, quorum, topology
from .line import Line
from .messages import Content
from .properties import Properties

_LAST_SECONDS = 0.25
#: The queues' names and times, lowest first. Together they hold a message for 48 days.
_STEPS = [("last", _LAST_SECONDS), *((f"{2**power}s", 2**power) for power in range(22))]
_LONGEST = 2**22 - 1
# A queue that someone has deleted is skipped, so its messages come early until it is made again.
_DECLARE_AGAIN_SECONDS = 30


class RetryQueues:
    """Those of one work queue. The lowest is made at the start, and others as waits need them."""

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self._names = [f"{topology.own_prefix(queue)}retry.{step}" for step, _ in _STEPS]
        self._exchanges = list(map(topology.exchange_name, self._names))
        self._seconds = {name: step[1] for name, step in zip(self._names, _STEPS, strict=True)}
        #: Why this user cannot have them.
        self.forbidden: str | None = None
        #: How many of them are known to exist.
        self.height = 0
        self._declared = 0
        self._declared_at = -math.inf

    def address(self, delay: float) -> tuple[str, str]:
        """The exchange and the routing key that hold a message for `delay`, rounded up."""
        seconds = _whole_seconds(delay)
        top = seconds.bit_length()
        path = [_STEPS[n][0] for n in range(top, -1, -1) if not n or seconds >> (n - 1) & 1]
        return self._exchanges[top], ".".join(path)

    def unwrap(self, content: Content) -> tuple[Content, float]:
        """The message without the traces of its way here, and how long it waited on that way."""
        if b"x-death" in content.properties:
            properties = Properties.split(content.properties)
            if passed := dead_letters.restore(properties, topology.own_prefix(self._queue)):
                waited = sum(self._seconds.get(name, 0) for name in passed)
                return Content(properties.join(), content.body), waited
        return content, 0

    async def prepare(self, line: Line) -> None:
        self.distrust()
        try:
            await self._declare(line, 0)
        except aiormq.ChannelAccessRefused as error:
            self.forbidden = " ".join(map(str, error.args))
        else:
            self.forbidden = None

    async def set_up(self, line: Line, delay: float) -> None:
        """Declare all that a wait of `delay` needs, from the bottom, so that none leads nowhere."""
        if time.monotonic() > self._declared_at + _DECLARE_AGAIN_SECONDS:
            self._declared, self._declared_at = 0, time.monotonic()
        needed = _whole_seconds(delay).bit_length() + 1
        if numbers := range(self._declared, needed):
            for number in numbers:
                await line.ask(self._declare(line, number))
            await quorum.wait_saved(line, [self._names[number] for number in numbers])
            self._declared = max(self._declared, needed)

    async def _declare(self, line: Line, number: int) -> None:
        name, exchange = self._names[number], self._exchanges[number]
        step, seconds = _STEPS[number]
        if number:
            onward = {"alternate-exchange": self._exchanges[number - 1]}
            arguments = quorum.dead_lettering(seconds, self._exchanges[number - 1])
        else:
            onward, arguments = {}, quorum.dead_lettering(seconds, "", self._queue)
        await quorum.declare(line, name, arguments)
        async with line.side_channel() as channel:
            await channel.exchange_declare(
                exchange, exchange_type="topic", durable=True, arguments=onward
            )
            await channel.queue_bind(name, exchange, f"#.{step}.#")
        self.height = max(self.height, number + 1)

    def distrust(self) -> None:
        """Declare them again before their next use."""
        self._declared = 0

    async def count(self, line: Line) -> int:
        """From the top, as the messages move. AMQP cannot list queues, so it asks for each."""
        try:
            for number in range(self.height, len(self._names)):
                if await topology.count(line, self._names[number]) is None:
                    break
                self.height = max(self.height, number + 1)
            names = reversed(self._names[: self.height])
            return sum([await topology.count(line, name) or 0 for name in names])
        except aiormq.ChannelAccessRefused:  # newer brokers want some permission even for this
            return 0


def _whole_seconds(delay: float) -> int:
    return max(0, math.ceil(min(delay - _LAST_SECONDS, _LONGEST)))
