"""Small actors, and a tracked message that records its outcome."""

import trio

from nexus_trio.actors.inbox import PlainTracked, Source
from nexus_trio.actors.ref import inbox_of


class Recorded(PlainTracked, Source):
    """It is its own source."""

    def __init__(self, message, *, broker=True):
        super().__init__(message, self)
        self.kept = self.failures_limited = broker
        self.outcomes = []

    def handled(self, item):
        self.outcomes.append("handled")

    def failed(self, item, error, in_hand):
        self.outcomes.append(type(error).__name__)

    def unfinished(self, item):
        self.outcomes.append("unfinished")

    def undelivered(self, item, at):
        self.outcomes.append("undelivered")


def send(ref, message):
    inbox_of(ref).deliver(item := Recorded(message))
    return item


async def collect(ctx, seen, seconds=0):
    """Takes `seconds` over each message, and raises those that are exceptions."""
    async for message in ctx:
        await trio.sleep(seconds)
        if isinstance(message, BaseException):
            raise message
        seen.append(message)
