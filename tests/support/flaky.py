"""A receiver that passes calls on to a real one, records them, and fails when told to."""

import math
from collections import Counter, defaultdict

import trio

from nexus_trio import TransportError

CALLS = ("get", "wait", "ack", "reject", "release", "defer", "renew", "record_attempts")


class Flaky:
    def __init__(self, inner, *, basic=False):
        """A `basic` one has none of the optional abilities."""
        if not basic:
            self.abilities = inner.abilities
        self.serializer = inner.serializer
        self.max_message_size = inner.max_message_size
        self.lease = inner.lease
        self.attributes = inner.attributes
        self.wait_recalled = inner.wait_recalled
        #: By name, when each call was made.
        self.calls = defaultdict(list)
        #: The size of each fetch that found something.
        self.fetches = []
        #: If set, it is awaited with the name of each call, and may raise or take time.
        self.before = None
        self._inner = inner
        self._failures = Counter()

    def fail(self, name, times=math.inf):
        self._failures[name] = times

    def heal(self):
        self._failures.clear()

    def die(self):
        """Nothing reaches the broker any more, as when the process is killed."""
        for name in CALLS:
            self.fail(name)

    async def _call(self, name, *args):
        self.calls[name].append(trio.current_time())
        if self.before is not None:
            await self.before(name)
        if self._failures[name] > 0:
            self._failures[name] -= 1
            await trio.lowlevel.checkpoint()
            raise TransportError(f"{name} failed")
        result = await getattr(self._inner, name)(*args)
        if name == "get" and result:
            self.fetches.append(len(result))
        return result

    def __getattr__(self, name):
        if name not in CALLS:
            raise AttributeError(name)
        return lambda *args: self._call(name, *args)
