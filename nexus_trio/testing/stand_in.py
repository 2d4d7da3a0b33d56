"""Where the sends of producers and of transactions go, while every queue is in memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from ..messenger.tables import Send, Steps, Transaction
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

    def post(self, endpoint: str, send: Send) -> list[str]:
        ids = self._queues[endpoint].post(send.batch, send.delay)
        self._on_sent(endpoint, send.messages)
        return ids

    def table(self, endpoint: str) -> "_Table":
        queue, deliver = self._queues[endpoint], partial(self._deliver, endpoint)
        return _Table(self.commits, deliver, queue.attributes, queue.max_message_size)

    def _deliver(self, endpoint: str, send: Send) -> None:
        self._queues[endpoint].broker.post(send.batch, send.delay)
        self._on_sent(endpoint, send.messages)


@attrs.define
class _Table:
    commits: Commits
    deliver: Callable[[Send], None]
    attributes: Mapping[str, str]
    max_message_size: int
    file: str | None = None

    def insert(self, transaction: Transaction, send: Send) -> Steps[None]:
        id = str(send.batch[0].message_id)
        return self.commits.insert(transaction, id, partial(self.deliver, send))
