"""Small actors, and a parcel that records its outcome."""

import trio

from nexus_trio.actors.parcel import Parcel


class Recorded(Parcel):
    def __init__(self, message, *, broker=True):
        super().__init__(message)
        self.kept = self.retried = broker
        self.outcomes = []

    def handled(self):
        self.outcomes.append("handled")

    def failed(self, error):
        self.outcomes.append(type(error).__name__)

    def unfinished(self):
        self.outcomes.append("unfinished")

    def stranded(self, at):
        self.outcomes.append("stranded")


def send(ref, message):
    ref.deliver(parcel := Recorded(message))
    return parcel


async def collect(ctx, seen, seconds=0):
    """Takes `seconds` over each message, and raises those that are exceptions."""
    async for message in ctx:
        await trio.sleep(seconds)
        if isinstance(message, BaseException):
            raise message
        seen.append(message)
