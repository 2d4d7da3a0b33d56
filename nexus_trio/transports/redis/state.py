"""The shared state of a stream: a key for each entry, which Redis expires by itself."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from ..._util.errors import ConfigurationError
from ...messenger.envelope import Outgoing
from ...messenger.state import FOR_GOOD, SharedState, Swap
from . import wire
from .connection import Argument
from .link import BATCH, Link, milliseconds
from .permissions import READING_STATE, SENDER, WRITING_STATE, Permissions
from .replication import Replication


class RedisState(SharedState):
    """It runs on the asyncio thread."""

    def __init__(
        self, new_link: Callable[[], Link], permissions: Permissions, replication: Replication
    ) -> None:
        self._permissions = permissions
        self._replication = replication
        #: A write waits for the replicas, and no read should wait with it.
        self.links = self._reading, self._writing = new_link(), new_link()
        self._turn_to_write = asyncio.Lock()

    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        await self._permissions.require(READING_STATE, self._reading)
        values: list[bytes | None] = []
        for start in range(0, len(names), BATCH):
            found = await self._reading.run("read_state", *self._keys(names[start : start + BATCH]))
            if found is None:
                raise ConfigurationError(
                    f"the message was sent, but the stream {self._reading.stream} has several "
                    "groups, and each gives its own reply; in the DSN, name the group to ask"
                )
            values += found
        return values

    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None:
        pairs: Iterable[tuple[Argument, Argument]]
        pairs = zip(self._keys(list(entries)), entries.values(), strict=True)
        await self._run("write_state", _lifetime(seconds), *chain.from_iterable(pairs))

    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        if batch:
            await self._permissions.require(SENDER, self._writing)
        expected = b"" if swap.expected is None else b"=" + swap.expected
        [key] = self._keys([swap.name])
        arguments = (key, expected, swap.value, _lifetime(swap.seconds))
        messages = wire.encode_all(batch, delayed=delay > 0)
        while (made := await self._run("swap", *arguments, milliseconds(delay), *messages)) < 0:
            pass  # delayed messages that are due go first
        return bool(made)

    async def _run(self, script: str, *arguments: Argument) -> Any:
        await self._permissions.require(WRITING_STATE, self._writing)
        async with self._turn_to_write:
            return await self._replication.run(self._writing, script, *arguments)

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [f"{self._reading.stream}__state__{name}" for name in names]


def _lifetime(seconds: float) -> int:
    """0 is for good: a server that is short of memory may evict any key that has an expiry."""
    return 0 if seconds >= FOR_GOOD else max(milliseconds(seconds), 1)
