"""The future that `send` returns."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any

import trio

from .._bridge.bridge import Bridge
from .._util.logs import Logger
from .structs import RecordMetadata

log = Logger("nexus_trio.kafka")


class Delivery:
    """Await it for the broker's answer, which is `None` under `acks=0`.

    Cancelling the wait does not cancel the send. It is a view of aiokafka's future, so one that
    nobody waits for costs no hop.
    """

    __slots__ = ("_bridge", "_event", "_future", "_watchers")

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._event: trio.Event | None = None
        self._future: asyncio.Future[RecordMetadata] | None = None
        self._watchers: tuple[Callable[[Any], object], ...] = ()

    def __await__(self) -> Generator[Any, None, RecordMetadata]:
        return self._wait().__await__()

    def done(self) -> bool:
        return self._future is not None and self._future.done()

    def cancelled(self) -> bool:
        return False

    def result(self) -> RecordMetadata:
        return self._finished().result()

    def exception(self) -> BaseException | None:
        return self._finished().exception()

    def add_done_callback(self, callback: Callable[["Delivery"], object]) -> None:
        """Have Trio call `callback(self)` once this is done. An error in it is logged."""

        def call() -> None:
            try:
                callback(self)
            except Exception:
                log.exception("A delivery's callback failed")

        def watch(future: asyncio.Future[Any]) -> None:
            future.add_done_callback(lambda _: self._bridge.post_back(call))

        if self.done():
            self._bridge.post_back(call)
        else:
            self._bridge.post(lambda: self._when_accepted(watch))

    def _finished(self) -> asyncio.Future[RecordMetadata]:
        if self._future is None or not self._future.done():
            raise asyncio.InvalidStateError("The broker has not answered yet")
        return self._future

    async def _wait(self) -> RecordMetadata:
        if self.done():
            await trio.lowlevel.checkpoint_if_cancelled()
            return self.result()
        if self._event is None:
            event = self._event = trio.Event()
            self.add_done_callback(lambda _: event.set())
        await self._event.wait()
        return self.result()

    # On the asyncio loop

    def _when_accepted(self, watcher: Callable[[Any], object]) -> None:
        if self._future is None:
            self._watchers += (watcher,)
        else:
            watcher(self._future)

    def _accept(self, future: asyncio.Future[RecordMetadata]) -> None:
        self._future = future
        for watcher in self._watchers:
            watcher(future)
        self._watchers = ()

    def _fail(self, error: Exception) -> None:
        future = asyncio.get_running_loop().create_future()
        future.set_exception(error)
        self._accept(future)
