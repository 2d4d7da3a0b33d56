"""Sends. They share one connection, and none waits for another's confirm."""

import asyncio
import time
from collections.abc import Sequence

from ...messenger.envelope import Outgoing
from . import messages, topology
from .connection import spawn
from .delays import DelayQueues
from .messages import Content, Publication
from .pool import ConnectionPool, Use
from .publisher import Publisher
from .settings import Settings

#: Room in the headers for what a copy adds.
_COPY_BYTES = 512
#: Any broker's `max_message_size` allows a body of this size.
_SMALL_BYTES = 4096


class Sender:
    def __init__(self, settings: Settings, pool: ConnectionPool, delays: DelayQueues) -> None:
        self._settings = settings
        self._pool = pool
        self._delays = delays
        self._turn = asyncio.Lock()
        self._set_up_on: Publisher | None = None
        self._largest = _SMALL_BYTES  # body that the broker has taken on that connection

    async def send(self, batch: Sequence[Outgoing], delay: float) -> None:
        """It waits out an alarm for `confirm_timeout`, and then fails with the broker's reason."""
        contents = [messages.compose(message) for message in batch]
        due = time.monotonic() + delay if delay and batch else None
        publisher = await self._pool.get(Use.SENDS)
        for content in contents:
            if error := publisher.oversize(content, _COPY_BYTES):
                raise error
        sending = spawn(self._send(contents, due))
        try:
            while not sending.done():
                await asyncio.wait([sending], timeout=self._settings.confirm_timeout)
                if not sending.done():
                    self._pool.check_alarm(Use.SENDS)
        finally:
            sending.cancel()
        sending.result()

    async def _send(self, contents: list[Content], due: float | None) -> None:
        """Over a body that is too large, the broker closes the channel with all that is on it.

        AMQP does not tell the limit, so a body that is the largest yet has the channel to itself.
        """
        if due is not None:  # before its turn, since new queues take a while
            async with self._turn:
                publisher = await self._set_up()
            await self._delays.set_up(publisher.connection, due - time.monotonic())
        size = max((len(content.body) for content in contents), default=0)
        await self._turn.acquire()
        alone = None
        try:
            publisher = await self._set_up()
            if size > self._largest:
                await publisher.wait_confirmed()
                alone = spawn(self._publish(publisher, contents, due, size))
                alone.add_done_callback(lambda _: self._turn.release())
        finally:
            if alone is None:
                self._turn.release()
        await (asyncio.shield(alone) if alone else self._publish(publisher, contents, due, size))

    async def _publish(
        self, publisher: Publisher, contents: list[Content], due: float | None, size: int
    ) -> None:
        if due is None:
            exchange = self._settings.exchange
            address = exchange["name"], exchange.get("default_publish_routing_key", "")
            publications = [Publication(*address, content) for content in contents]
        else:
            delay = max(0, due - time.monotonic())
            publications = [self._delays.publication(content, delay) for content in contents]
        refusals = await publisher.publish(publications)
        self._largest = max(self._largest, size)
        publisher.raise_first(refusals)

    async def _set_up(self) -> Publisher:
        publisher = await self._pool.get(Use.SENDS)
        if publisher is not self._set_up_on or publisher.was_unroutable:
            if self._settings.auto_setup:
                await topology.set_up(publisher.connection, self._settings)
            self._delays.forget_declared()
            self._set_up_on, self._largest = publisher, _SMALL_BYTES
            publisher.was_unroutable = False
        return publisher
