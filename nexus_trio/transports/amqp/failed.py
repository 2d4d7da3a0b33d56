"""Reading the failed queues. What is read stays unacked, and closing puts it back in its place."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence

import attrs
from pamqp.commands import Basic

from ...messenger.failed import FailedMessage, FailedStore
from ..page import Page
from . import topology
from .line import Line
from .messages import Content, Draft, Progress, handed_back, read_parked
from .publisher import Publisher
from .settings import Settings


@attrs.frozen
class ParkedMessage(FailedMessage):
    queue: str = attrs.field(repr=False)
    tag: int = attrs.field(repr=False)
    content: Content = attrs.field(repr=False)


class FailedReader(FailedStore):
    def __init__(
        self,
        settings: Settings,
        publisher: Callable[[], Awaitable[Publisher]],
        ids: Collection[str] | None,
    ) -> None:
        self._settings = settings
        self._publisher = publisher
        self._ids = ids
        self.line = Line(settings, self._hear)
        self._unread: dict[str, int] = {}  # counted at the start, so that reading ends
        self._held: set[int] = set()
        self._answer: asyncio.Future[tuple[int, Content] | None] = asyncio.Future()

    async def open(self) -> None:
        await self.line.open()
        for queue in self._settings.consumed:
            self._unread[queue] = await self.line.ask(topology.count_failed(self.line, queue))

    async def next_page(self) -> list[FailedMessage]:
        page = Page()
        for queue in self._unread:
            while self._unread[queue] and not page.full:
                self._unread[queue] -= 1
                self._answer = asyncio.Future()
                self.line.send([Basic.Get(queue=topology.failed_queue(queue))])
                if (answer := await self.line.ask(self._answer)) is None:
                    self._unread[queue] = 0
                    break
                tag, content = answer
                message = read_parked(content)
                if self._ids is None or message.id in self._ids:
                    fields = attrs.asdict(message, recurse=False)
                    parked = ParkedMessage(**fields, queue=queue, tag=tag, content=content)
                    page.add(parked, content.size)
                    self._held.add(tag)
        return page.messages

    async def requeue(self, messages: Sequence[FailedMessage]) -> int:
        held, publisher = self._still_held(messages), await self._publisher()
        drafts = [
            Draft("", m.queue, handed_back(m.content, m.message_id, Progress())) for m in held
        ]
        refusals = await publisher.publish(drafts)
        count = await self.remove([m for m, why in zip(held, refusals, strict=True) if not why])
        if refusal := next(filter(None, refusals), None):
            raise publisher.line.error(refusal)
        return count

    async def remove(self, messages: Sequence[FailedMessage]) -> int:
        tags = {message.tag for message in self._still_held(messages)}
        self._held -= tags
        self.line.send(map(Basic.Ack, tags))
        await self.line.ask(self.line.channel.basic_qos())  # its answer shows that they are read
        return len(tags)

    def _still_held(self, messages: Sequence[FailedMessage]) -> list[ParkedMessage]:
        return [m for m in messages if isinstance(m, ParkedMessage) and m.tag in self._held]

    def _hear(self, method: int, arguments: bytes, content: Content) -> None:
        if not self._answer.done():
            found = method == Basic.GetOk.index
            self._answer.set_result((int.from_bytes(arguments[:8]), content) if found else None)
