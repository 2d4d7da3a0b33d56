"""The shared state of a queue, in the table `nexus_entries`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from ...messenger.envelope import Outgoing
from ...messenger.state import SharedState, Swap
from .batch import Address, swap_call
from .installation import READING_STATE, SENDER, WRITING_STATE, Installation
from .link import Link

_READ = """SELECT name, value FROM {}.nexus_entries
    WHERE queue = %s AND name = ANY (%s::text[]) AND expires > now()"""
_WRITE = """WITH written AS (
    INSERT INTO {}.nexus_entries
    SELECT now() + make_interval(secs => %s), %s, * FROM unnest(%s::text[], %s::bytea[])
    ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value, expires = excluded.expires
) SELECT 1"""
_PRUNE_ROWS = 1000
_PRUNE = """WITH pruned AS (
    DELETE FROM {0}.nexus_entries WHERE ctid = ANY (ARRAY (
        SELECT ctid FROM {0}.nexus_entries WHERE expires <= now()
        ORDER BY expires LIMIT %s FOR UPDATE SKIP LOCKED
    )) RETURNING 1
) SELECT count(*) FROM pruned"""
_RETRY_SECONDS = 0.05


class PostgresqlState(SharedState):
    """It runs on the asyncio thread, and shares the connection of the sends."""

    def __init__(
        self, link: Link, installation: Installation, queue: str, on_sent: Callable[[], None]
    ) -> None:
        self._link = link
        self._installation = installation
        self._queue = queue
        self._on_sent = on_sent

    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        await self._installation.require(READING_STATE, self._link)
        query = _READ.format(self._installation.prefix)
        return list(map(dict(await self._link.rows(query, [self._queue, list(names)])).get, names))

    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None:
        await self._installation.require(WRITING_STATE, self._link)
        values = [seconds, self._queue, list(entries), list(entries.values())]
        await self._link.call(_WRITE.format(self._installation.prefix), values)

    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        for role in (WRITING_STATE, SENDER) if batch else (WRITING_STATE,):
            await self._installation.require(role, self._link)
        address = Address(self._installation.schema, self._queue)
        call = swap_call("nexus_try_swap", address, swap, batch, delay, "%s")
        # An open transaction has set the entry, and only its end tells whether that stands.
        while (made := (await self._link.call(*call))[0]) is None:  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_SECONDS)
        if made and batch:
            self._on_sent()
        return bool(made)

    async def prune(self) -> bool:
        (count,) = await self._link.call(_PRUNE.format(self._installation.prefix), [_PRUNE_ROWS])
        return bool(count == _PRUNE_ROWS)
