"""The shared state of a queue in memory."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence

import trio

from ..._bridge.clock import time_is_virtual
from ...messenger.envelope import Outgoing
from ...messenger.state import SharedState, Swap


class MemoryState(SharedState):
    """Its plain methods are for any thread."""

    def __init__(self, post: Callable[[Sequence[Outgoing], float], None]) -> None:
        self._post = post
        self._entries: dict[str, tuple[bytes, float]] = {}
        self._lock = threading.Lock()
        self._prune_at = 100
        self._waiting = trio.lowlevel.ParkingLot()
        self.now: Callable[[], float] = time.monotonic

    def follow_the_clock(self) -> None:
        """Use Trio's clock only if it is virtual, since each run's real one has its own offset."""
        virtual = trio.lowlevel.current_clock().current_time
        self.now = virtual if time_is_virtual() else time.monotonic

    def look_up(self, name: str) -> bytes | None:
        value, expires = self._entries.get(name, (None, 0))
        return value if self.now() < expires else None

    def swap_now(self, swap: Swap) -> bool:
        with self._lock:
            if is_made := self.look_up(swap.name) == swap.expected:
                self._set(swap.name, swap.value, swap.seconds)
        return is_made

    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        await trio.lowlevel.checkpoint()
        return list(map(self.look_up, names))

    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None:
        await trio.lowlevel.checkpoint()
        with self._lock:
            for name, value in entries.items():
                self._set(name, value, seconds)
        self._waiting.unpark_all()

    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        await trio.lowlevel.checkpoint()
        if is_made := self.swap_now(swap):
            self._post(batch, delay)
            self._waiting.unpark_all()
        return is_made

    async def wait(self, seconds: float) -> None:
        # No polling, so that an idle year of virtual time takes no real time.
        await self._waiting.park()

    def _set(self, name: str, value: bytes, seconds: float) -> None:
        self._entries[name] = (value, (now := self.now()) + seconds)
        if len(self._entries) >= self._prune_at:
            self._entries = {name: each for name, each in self._entries.items() if now < each[1]}
            self._prune_at = 2 * len(self._entries) + 100
