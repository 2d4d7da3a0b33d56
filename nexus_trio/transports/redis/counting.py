"""Counting a group's messages. Redis tells only a stream's length, so some counts must read it."""

from itertools import cycle

import attrs

from ...messenger.scans import Scan
from ...messenger.transport import TransportStatistics
from .link import Link
from .permissions import STATS, Permissions


@attrs.define
class _Range:
    """The entries between two ids. `after` moves on as they are read, and is empty at the end."""

    key: str | bytes
    after: bytes
    last: bytes
    read: int = 0
    #: How many of those are our group's. All are, except in the failed stream.
    ours: int = 0


class Counting:
    """If a scan runs out of time, what it has not read is counted in, so no count is too low."""

    def __init__(self, link: Link, permissions: Permissions) -> None:
        self._link = link
        self._permissions = permissions
        # The last whole count of parked messages. It holds until the failed stream changes.
        self._counted_version, self._parked_count = b"", 0

    async def statistics(self, scan: Scan) -> TransportStatistics:
        await self._permissions.require(STATS, self._link)
        ready, delayed, in_flight, failed, uncounted = await self._link.run("statistics")
        for stream in uncounted:
            ready += await self._undelivered(scan, *stream)
        return TransportStatistics(ready, delayed, in_flight, await self._parked(scan, *failed))

    async def _undelivered(
        self, scan: Scan, key: bytes, last_delivered: bytes, length: int, at_most: int
    ) -> int:
        """Count the entries ahead of the group or those behind it, whichever are fewer."""
        behind, ahead = _Range(key, b"0-0", last_delivered), _Range(key, last_delivered, b"+")
        if not await self._read_one_of(scan, behind, ahead):
            scan.unread += max(length - behind.read - ahead.read, 0)
            return max(min(at_most, length - behind.read), ahead.read)
        return length - behind.read if ahead.after else ahead.read

    async def _parked(self, scan: Scan, version: bytes, length: int) -> int:
        if version != self._counted_version:
            entries = _Range(self._link.failed, b"0-0", b"+")
            if not await self._read_one_of(scan, entries):
                scan.unread += (unread := max(length - entries.read, 0))
                return entries.ours + unread
            self._counted_version, self._parked_count = version, entries.ours
        return self._parked_count

    async def _read_one_of(self, scan: Scan, *ranges: _Range) -> bool:
        """Read them by turns until one ends. It returns false if the scan gives up first."""
        for each in cycle(ranges):
            read, ours, each.after = await self._link.run("count", each.key, each.after, each.last)
            each.read, each.ours, scan.read = each.read + read, each.ours + ours, scan.read + read
            if not each.after or (each is ranges[-1] and scan.gives_up()):
                break
        return not each.after
