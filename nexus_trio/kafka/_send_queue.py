"""Records on their way from `send` to aiokafka."""

import asyncio
import math
import time
from collections import deque
from typing import Any

from .._bridge.bridge import Bridge
from .delivery import Delivery
from .errors import ProducerClosed
from .structs import TopicPartition

Headers = list[tuple[str, bytes | None]]
# Delivery, key, value, timestamp, headers, size and deadline: a tuple is the cheapest to make.
Entry = tuple[Delivery, bytes | None, bytes | None, int | None, Headers, int, float]


class SendQueue:
    """One partition's queue, so that a stuck partition holds up no other.

    Trio appends, and wakes the asyncio loop only if it has run dry. There is no lock: each
    counter has one writer, and a deque's ends are atomic.
    """

    def __init__(self, bridge: Bridge, accumulator: Any, tp: TopicPartition) -> None:
        self._bridge = bridge
        self._accumulator = accumulator
        self._tp = tp
        self._queue: deque[Entry] = deque()
        self._bytes_in = self._bytes_out = 0
        self._awake = False
        self._task: asyncio.Task[None] | None = None

    def size(self) -> int:
        return self._bytes_in - self._bytes_out

    def put(self, entry: Entry) -> None:
        self._bytes_in += entry[5]
        self._queue.append(entry)
        if not self._awake:
            self._awake = True
            self._bridge.post(self._wake)

    # On the asyncio loop

    def emptied(self) -> asyncio.Future[None]:
        """Done once aiokafka has all that is queued now."""
        future = asyncio.get_running_loop().create_future()
        if self._queue:
            self._queue[-1][0]._when_accepted(
                lambda _: None if future.done() else future.set_result(None)
            )
        else:
            future.set_result(None)
        return future

    def fail(self) -> None:
        if self._task is not None:
            self._task.cancel()
        while self._queue:
            self._queue.popleft()[0]._fail(ProducerClosed("stopped before the record was sent"))

    def _wake(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._pump())

    async def _pump(self) -> None:
        queue, add = self._queue, self._accumulator.add_message
        while True:
            if not queue:
                self._awake = False
                if not queue:  # Trio may have appended while it still saw us awake.
                    self._task = None
                    return
                self._awake = True
            delivery, key, value, timestamp, headers, size, deadline = queue[0]
            timeout = deadline if deadline == math.inf else deadline - time.monotonic()
            try:
                delivery._accept(await add(self._tp, key, value, timeout, timestamp, headers))
            except Exception as error:
                if delivery._future is not None:  # `fail` was first
                    return
                delivery._fail(error)
            queue.popleft()
            self._bytes_out += size
