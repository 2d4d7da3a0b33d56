"""Leasing messages, and waiting until there are some."""

import asyncio
import math
import secrets
import time
from collections.abc import Collection
from typing import Any

from ...messenger.envelope import Delivery
from .ahead import Batch, FetchAhead
from .batch import storable
from .bookmarks import Bookmarks
from .installation import WORKER, Installation
from .leases import Leases
from .link import Connection, Link
from .poll import set_within
from .settings import Settings
from .wire import read_deliveries, to_text_array

#: The most messages that one statement leases or goes through, since others wait for it.
MAX_FETCH = 2000
_MOST_BYTES = 2**28
# So much comes with the answer to a fetch. More takes a request of its own, with a time to match.
_AT_ONCE_BYTES = 2**20
# How long one `get` may search past messages that wait for their key.
_DIGGING_SECONDS = 0.25
# Sends come in bursts, and not all of them notify. So polls start this close, and then spread out.
_FIRST_PAUSE = 0.002
_PRUNE_SECONDS = 60


class Fetcher:
    def __init__(self, settings: Settings, installation: Installation, leases: Leases) -> None:
        self.link = Link(settings, self._greet, self.announce)
        self._queue, self._lease_seconds = settings.queue, settings.redeliver_timeout
        self._installation = installation
        self._leases = leases
        self._bookmarks = Bookmarks()
        self._ahead = FetchAhead(self._fetch, lambda lease: leases.abandon(lease, self.link))
        self._has_news = False
        self._should_look = asyncio.Event()
        self._pause = _FIRST_PAUSE
        self._prune_at = 0.0

    def announce(self) -> None:
        """There may be something new to fetch."""
        self._has_news = True
        self._should_look.set()

    def handed_back(self) -> None:
        self._ahead.outdate()
        self.announce()

    async def stop(self) -> None:
        """Hand back all that is held."""
        await self._ahead.stop()
        await self._leases.end_all(self.link)

    async def get(self, limit: int, max_bytes: int, skip: Collection[str] = ()) -> list[Delivery]:
        await self._installation.require(WORKER, self.link)
        if limit <= 0 or max_bytes <= 0:
            return []
        await self._prune_floors()
        batch = await self._ahead.take(limit, max_bytes, skip)
        if (batch := batch or await self._dig(limit, max_bytes, skip)) is None:
            return []
        with self._leases.guard(batch.lease, self.link):
            await self._ahead.expect_more(limit, skip, batch.count)
            return read_deliveries(await batch.rows.fetchall(), batch.lease)

    async def wait(self, interval: float, skip: Collection[str]) -> None:
        """It polls by itself, since a look costs less than a round of the receiver's."""
        while True:
            if self._has_news:
                self._pause = _FIRST_PAUSE
                if not skip:
                    return
            self._has_news = False
            self._should_look.clear()
            if (quiet_for := await self._look(skip)) <= 0:
                return
            await set_within(min(self._pause, interval, quiet_for), self._should_look)
            self._pause = min(self._pause * 2, interval)

    async def _dig(self, limit: int, max_bytes: int, skip: Collection[str]) -> Batch | None:
        """Fetch, and reach further each time that all new messages wait for their key."""
        reach, until = 0, time.monotonic() + _DIGGING_SECONDS
        while True:
            await self._leases.end_abandoned(self.link)
            self._has_news = False
            if isinstance(found := await self._fetch(limit, max_bytes, skip, reach), Batch):
                return found
            if not found or time.monotonic() >= until:
                return None
            reach = min(max(reach, limit) * 8, MAX_FETCH)

    async def _fetch(
        self, limit: int, max_bytes: int, skip: Collection[str], reach: int = 0, slack: float = 0
    ) -> Batch | bool:
        """A batch, or else whether another try may find one.

        It goes through `reach` new messages if that is above `limit`. `slack` lengthens the lease.
        """
        schema, began = self._installation.prefix, time.monotonic()
        read = f"SELECT * FROM {schema}.nexus_read()"
        wanted = min(limit, MAX_FETCH), min(max_bytes, _MOST_BYTES), reach
        with self._leases.guard(lease := secrets.randbits(63), self.link):
            found, rows = await self.link.call_and_read(
                f"""SELECT bookmark::text, (bookmark -> 'has_work')::boolean, taken, bytes, ticket,
                    (date_part('epoch', (bookmark ->> 'made_at')::timestamptz) * 1000)::bigint - 1
                FROM {schema}.nexus_fetch(%s, %s, %s, %s, %s, %s, %s, %s, %s)""",
                (*self._search(skip), *wanted, lease, self._lease_seconds + slack, _AT_ONCE_BYTES),
                read, _AT_ONCE_BYTES,
            )  # fmt: skip
            bookmark, has_work, count, size, ticket, server_ms = found
            self._bookmarks.keep(skip, bookmark, began, time.monotonic())
            if not count:
                return bool(has_work)
            if ticket:
                show = "SELECT FROM set_config('nexus_trio.ticket', %s, false)"
                _, rows = await self.link.call_and_read(show, [ticket], read, size)
            if rows.rowcount < count:  # the lease was undone or ran out, or a row has moved
                self._leases.abandon(lease, self.link)
                return True
        self._leases.hold(lease, count, server_ms / 1000 + self._lease_seconds)
        self._pause = _FIRST_PAUSE
        return Batch(lease, count, size, rows)

    async def _look(self, skip: Collection[str]) -> float:
        """The seconds until a fetch has something to do, as far as is known."""
        began, search = time.monotonic(), self._search(skip)
        query = f"""SELECT to_jsonb(b)::text, CASE WHEN has_work THEN 0 ELSE quiet_for END
            FROM {self._installation.prefix}.nexus_look(%s, %s, %s) AS b"""
        row: Any = await self.link.poll(query, search) or await self.link.call(query, search)
        bookmark, quiet_for = row
        self._bookmarks.keep(skip, bookmark, began, time.monotonic())
        return math.inf if quiet_for is None else float(quiet_for)

    def _search(self, skip: Collection[str]) -> tuple[str, str, str | None]:
        types = to_text_array(map(storable, skip))
        return self._queue, types, self._bookmarks.find(skip, time.monotonic())

    async def _prune_floors(self) -> None:
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + _PRUNE_SECONDS
            await self.link.call(f"SELECT {self._installation.prefix}.nexus_prune_floors()", ())

    async def _greet(self, connection: Connection) -> None:
        await self._installation.greet(connection)
        query = f"SELECT pg_backend_pid(), {self._installation.prefix}.nexus_channel(%s)"
        [(process, channel)] = await (await connection.execute(query, [self._queue])).fetchall()
        # A pooler makes up the number that it tells us. There, LISTEN would be left to others.
        if process == connection.info.backend_pid:
            await connection.execute(f"LISTEN {channel}")
