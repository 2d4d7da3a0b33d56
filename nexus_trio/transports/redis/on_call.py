"""Looking into a queue and emptying it, in steps between which Redis serves everyone else."""

import hashlib
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import attrs

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from ...messenger.errors import MessageError
from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.scans import Scan
from ...messenger.transport import CountsByType, TransportStatistics
from . import wire
from .connection import Command
from .link import Link
from .permissions import PURGE, STATS, Permissions

logger = Logger("nexus_trio.transports")

#: A message, after the numbers that it is sorted by.
_Placed = tuple[tuple[float, int], QueuedMessage]


class OnCall:
    """It reads the queue part by part. A part is a function of walking.lua, and its arguments."""

    def __init__(self, link: Link, permissions: Permissions) -> None:
        self._link = link
        self._permissions = permissions

    async def oldest_age(self) -> float:
        await self._permissions.require(STATS, self._link)
        return int(await self._link.run("oldest")) / 1000

    async def statistics_by_type(self, scan: Scan) -> CountsByType:
        await self._permissions.require(STATS, self._link)
        _, streams, last_failed = await self._link.run("outline")
        parts: list[Command] = [
            (walk, key, last) for walk in ("pending", "unread") for key, last, _ in streams
        ]
        counts = defaultdict[str | None, Counter[bytes]](Counter)
        for part in [*parts, ("delayed",), ("failed", self._link.failed, last_failed)]:
            cursor = None
            while _goes_on(cursor, scan):
                cursor, read, rows = await self._link.run("tally", cursor or b"", *part)
                scan.read += read
                for state, type, count in rows:
                    counts[_read_type(type)][state] += count
        states = (b"ready", b"delayed", b"in-flight", b"failed")
        return {
            type: TransportStatistics(*(found[state] for state in states))
            for type, found in counts.items()
        }

    async def peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int, scan: Scan
    ) -> list[QueuedMessage]:
        await self._permissions.require(STATS, self._link)
        now, streams, _ = await self._link.run("outline")
        parts: list[Command]
        if state == "in-flight":
            parts = [("pending", key, "+", name) for key, _, names in streams for name in names]
        elif state == "delayed":
            parts = [(walk, now + 1, "inf") for walk in ("retries", "delayed")]
        else:
            parts = [
                (walk, key, last) for walk in ("pending", "unread") for key, last, _ in streams
            ]
            parts += [(walk, "-inf", now) for walk in ("retries", "delayed")]
        found: list[_Placed] = []
        for part in parts:
            found += await self._list(part, state, type, limit, max_bytes, scan)
            found = _front(sorted(found, key=lambda each: each[0]), limit, max_bytes)
        return [message for _, message in found]

    async def purge(self, type: str | None, on_removed: OnRemoved) -> None:
        """Delayed, unread, then pending: messages move in that order, so none is missed."""
        await self._permissions.require(PURGE, self._link)
        is_shared, has_group, has_php, delayed = await self._link.run("sharing")
        if is_shared and not has_group:
            raise ConfigurationError(
                f"the stream {self._link.stream} has no such group, and its messages are those of "
                "other groups"
            )
        if is_shared and has_php and type is not None:
            raise ConfigurationError(
                "a stream with several groups cannot be purged by type while this group has PHP "
                "workers, since they would get the other messages at one a minute"
            )
        await self._link.run("adopt")
        await self._purge(type, on_removed, "delayed")
        _, streams, _ = await self._link.run("outline")
        for walk in ("unread", "pending"):
            for key, last, _ in streams:
                await self._purge(type, on_removed, walk, key, last)
        if is_shared and delayed:
            logger.warning(
                "The stream's %d delayed message(s) stay, since other groups get them too", delayed
            )

    async def _purge(self, type: str | None, on_removed: OnRemoved, *part: str | bytes) -> None:
        cursor = b""
        while True:
            reached, count = await self._link.run("purge", cursor, _write_type(type), *part)
            on_removed(count)
            if reached == b"":
                return
            cursor = reached or cursor

    async def _list(
        self,
        part: Command,
        state: QueueState,
        type: str | None,
        limit: int,
        max_bytes: int,
        scan: Scan,
    ) -> list[_Placed]:
        found: list[_Placed] = []
        cursor = None
        while len(found) < limit and max_bytes > 0 and _goes_on(cursor, scan):
            cursor, read, rows = await self._link.run(
                "list", cursor or b"", _write_type(type), min(limit - len(found), 2**31), *part
            )
            scan.read += read
            found += (page := [_read(self._link.stream, state, row) for row in rows])
            max_bytes -= sum(len(message.body or b"") for _, message in page)
        return found


def _goes_on(cursor: bytes | None, scan: Scan) -> bool:
    """Each part gets its first step, so that a long part does not hide the short ones."""
    return cursor is None or (cursor != b"" and not scan.gives_up())


def _front(found: list[_Placed], limit: int, max_bytes: int) -> list[_Placed]:
    for count, (_, message) in enumerate(found, 1):
        max_bytes -= len(message.body or b"")
        if count == limit or max_bytes <= 0:
            return found[:count]
    return found


def _read(stream: str, state: QueueState, row: list[Any]) -> _Placed:
    name, first_id, type, count, due, raw = row
    id, due = name.decode() or "0-0", float(due) / 1000
    message = Delivery(id, raw, {}, message_id=f"{stream}-{id}", sent_at=wire.time_of(id))
    with suppress(MessageError):  # then it is shown as it is stored
        message = wire.decode(stream, id, raw)
    wire.note_first_id(message, stream, first_id.decode())
    queued = QueuedMessage(
        message_id=str(message.message_id), type=_read_type(type), state=state,
        sent_at=message.sent_at or None, due=due if state == "delayed" else None,
        attempts=wire.read_delivery_count(count)[0], key=message.key, body=message.body,
    )  # fmt: skip
    if not name and queued.message_id == f"{stream}-{id}":  # it gets its id when it falls due
        digest = hashlib.sha1(raw, usedforsecurity=False).hexdigest()
        queued = attrs.evolve(queued, message_id=f"{stream}-delayed-{digest[:16]}")
    if state == "delayed" or not name:
        return (due, 0), queued
    return (wire.time_of(id), int(id.rpartition("-")[2])), queued


def _write_type(type: str | None) -> bytes:
    return b"" if type is None else b"=" + type.encode(errors="surrogatepass")


def _read_type(raw: bytes) -> str | None:
    return raw[1:].decode(errors="backslashreplace") if raw else None
