"""Where the sends of producers and of transactions go, while every queue is in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..messenger.sends import Send
from ..messenger.state import Swap
from ..messenger.tables import Steps, Transaction
from ..transports.memory import MemoryTransport
from .commits import Commits


class MemoryStandIn:
    """Any thread may use it."""

    def __init__(
        self, queues: Mapping[str, MemoryTransport], on_sent: Callable[[str, list[Any]], None]
    ) -> None:
        self._queues = queues
        self._on_sent = on_sent
        self.commits = Commits()

    def queue(self, endpoint: str) -> MemoryTransport:
        return self._queues[endpoint]

    def post(self, endpoint: str, send: Send) -> list[str | None]:
        ids = self._queues[endpoint].post(send)
        self._on_sent(endpoint, [m for m, id in zip(send.messages, ids, strict=True) if id])
        return ids

    def table(self, endpoint: str) -> "_Table":
        return _Table(self.commits, self._queues[endpoint], partial(self._on_sent, endpoint))


class _Table:
    file: str | None = None

    def __init__(
        self, commits: Commits, queue: MemoryTransport, on_sent: Callable[[list[Any]], None]
    ) -> None:
        self._commits = commits
        self._broker = queue.broker
        self._on_sent = on_sent
        self.attributes = queue.attributes
        self.max_message_size = queue.max_message_size

    def insert(self, transaction: Transaction, send: Send, swap: Swap | None) -> Steps[bool]:
        if swap is not None and self._broker.state.look_up(swap.name) is not None:
            return False
        id, deliver = str(send.batch[0].message_id), partial(self._deliver, send, swap)
        return (yield from self._commits.insert(transaction, id, swap and swap.name, deliver))

    def _deliver(self, send: Send, swap: Swap | None) -> None:
        if swap is None or self._broker.state.swap_now(swap):
            self._broker.post(send.batch, send.delay)
            self._on_sent(send.messages)
