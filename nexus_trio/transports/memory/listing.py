"""The messages of a queue in memory, as an operator sees them."""

import time
from collections.abc import Iterator

import trio

from ...messenger.envelope import Outgoing
from ...messenger.queued import QueuedMessage, QueueState
from .broker import Entry, MemoryBroker, type_of


def listed(broker: MemoryBroker, state: QueueState) -> Iterator[QueuedMessage]:
    entries = (entry for entry in broker.entries.values() if state_of(entry) == state)
    if state != "delayed":
        return (_of_entry(entry, state) for entry in entries)
    sends = [
        _queued(id, message, type_of(message), state, due, 0) for due, id, message in broker.delayed
    ]
    retries = [_of_entry(entry, state) for entry in entries]
    return iter(sorted(sends + retries, key=lambda each: each.due or 0))


def state_of(entry: Entry) -> QueueState:
    return "delayed" if entry.deferred else "ready" if entry.holder is None else "in-flight"


def _of_entry(entry: Entry, state: QueueState) -> QueuedMessage:
    return _queued(entry.id, entry.message, entry.type_name, state, entry.due, entry.attempts)


def _queued(
    id: int, message: Outgoing, type: str | None, state: QueueState, due: float, attempts: int
) -> QueuedMessage:
    return QueuedMessage(
        message_id=message.message_id or str(id), type=type, state=state, sent_at=message.sent_at,
        due=time.time() + due - trio.current_time() if state == "delayed" else None,
        attempts=attempts, key=message.key, body=message.body,
    )  # fmt: skip
