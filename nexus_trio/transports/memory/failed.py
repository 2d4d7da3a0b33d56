"""The failed store of a queue in memory."""

from collections.abc import Collection, Sequence

from trio.lowlevel import checkpoint

from ...messenger.envelope import Outgoing
from ...messenger.failed import FailedMessage, FailedStore
from ...messenger.transport import id_set
from ..page import Page
from .broker import MemoryBroker


class MemoryFailedStore(FailedStore):
    def __init__(self, broker: MemoryBroker, ids: Collection[str] | None) -> None:
        self._broker = broker
        wanted = None if ids is None else id_set(ids)
        parked = [m for m in broker.failed.values() if wanted is None or m.id in wanted]
        self._messages = iter(sorted(parked, key=lambda message: int(message.id)))

    async def next_page(self) -> Sequence[FailedMessage]:
        await checkpoint()
        page = Page()
        while not page.full and (message := next(self._messages, None)) is not None:
            page.add(message, len(message.body or b""))
        return page.messages

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        found = await self._pop(messages)
        self._broker.catch_up()  # what is due by now goes first
        for m in found:
            self._broker.add(Outgoing(m.body, m.headers, m.key, m.message_id, m.sent_at))
        return len(found)

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        return len(await self._pop(messages))

    async def _pop(self, messages: Sequence[FailedMessage]) -> list[FailedMessage]:
        await checkpoint()
        return [m for m in messages if self._broker.failed.pop(m.id, None) is not None]
