"""Work for the broker, sent by the batch and tried until it goes through."""

import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from ..._util.backoff import Backoff
from ..._util.errors import describe
from ..._util.logs import duration
from ..._util.throttle import ThrottledLog
from ..._util.wakeup import Wakeup

T = TypeVar("T")

_BACKOFF = Backoff(delay=0.1, max_delay=5)
_MAX_BATCH = 10_000


class Batcher(Generic[T]):
    """Whatever is put in while one batch is on its way makes up the next: no timer is needed."""

    def __init__(
        self,
        what: str,
        send: Callable[[list[T]], Awaitable[None]],
        log: ThrottledLog,
        *,
        ordered: bool = True,
    ) -> None:
        self.items: list[T] = []
        self._what = what
        self._send = send
        self._log = log
        self._ordered = ordered
        self._wakeup = Wakeup()
        self._backoff = trio.CancelScope()
        self._hurried = False

    def put(self, item: T) -> None:
        if not self.items:
            self._wakeup.set()
        self.items.append(item)

    def hurry(self) -> None:
        """Time is short: try again now, and often."""
        self._hurried = True
        self._backoff.cancel()

    async def run(self, after_batch: Callable[[], None]) -> None:
        failures, size = 0, _MAX_BATCH
        while True:
            while not self.items:
                await self._wakeup.wait()
            count = min(size, len(self.items))
            try:
                await self._send(self.items[:count])
            except Exception as error:
                failures += 1
                wait = _BACKOFF.after(1 if self._hurried else failures)
                self._log.log(
                    logging.ERROR, "Could not %s, and will try again in %s: %s",
                    self._what, duration(wait), describe(error), error=error,
                )  # fmt: skip
                if not self._ordered:  # so that one impossible item does not hold up the rest
                    self.items.append(self.items.pop(0))
                    size = 1
                with trio.CancelScope() as self._backoff:
                    await trio.sleep(wait)
            else:
                del self.items[:count]
                failures, size = 0, min(2 * size, _MAX_BATCH)
                after_batch()
                if self.items:  # or else it is about to wait anyway
                    await trio.lowlevel.checkpoint()
