"""One consumer of a group: what it takes, holds and settles."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import MessageError, TransportError
from ...messenger.failed import Failure
from . import wire
from .link import Argument, Link

logger = logging.getLogger("nexus_trio.transports")

#: Redis serves nobody else during a script, so each deals with this many entries at most.
BATCH = 2000


class Consumer:
    def __init__(self, link: Link) -> None:
        self._link = link
        # A message can come back to us under the same id, and then the older delivery is void.
        self._held: dict[int | str, Delivery] = {}
        # Keeps `_held` in step with the server.
        self._turn = asyncio.Lock()
        # A fetch got no answer, so entries that we know nothing of may be under our name.
        self._unsure = False
        self._tidying: asyncio.Task[None] | None = None
        self._joined = False

    async def get(self, limit: int, max_bytes: int) -> list[Delivery]:
        async with self._turn:
            if self._unsure or not self._joined:
                await self._tidy()
            self._joined = self._unsure = True
            try:
                deliveries = await self._fetch(min(limit, BATCH), max_bytes)
            except asyncio.CancelledError:  # there may be no next fetch to put it right
                self._tidying = asyncio.create_task(self._tidy_soon())
                raise
            self._unsure = False
            self._held.update({delivery.id: delivery for delivery in deliveries})
            return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("ack", deliveries)

    async def reject(self, failures: Sequence[Failure]) -> list[Delivery]:
        by_delivery = {failure.delivery: failure for failure in failures}

        def values(delivery: Delivery) -> list[Argument]:
            failure = by_delivery[delivery]
            # The script copies the entry itself. This is for one that was trimmed meanwhile.
            spare = wire.encode(Outgoing(delivery.body, delivery.headers, delivery.key))
            texts = [
                t.encode(errors="backslashreplace") for t in (failure.error, failure.traceback)
            ]
            return [*texts, delivery.attempts, spare]

        return await self._settle("park", list(by_delivery), values)

    async def release(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle(
            "release", deliveries, lambda d: [wire.delivery_count(d.attempts, d.suspect)]
        )

    async def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("renew", deliveries, keep=True)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._settle(
            "record",
            list(attempts),
            lambda d: [wire.delivery_count(attempts[d], d.suspect)],
            keep=True,
        )

    async def leave(self) -> None:
        """Hand everything back, and delete our name."""
        async with self._turn:
            self._held.clear()
            if self._joined:
                await self._tidy()
                await self._link.run("readd")

    async def _fetch(self, limit: int, max_bytes: int) -> list[Delivery]:
        ids, messages, counts = await self._link.run("fetch", limit, max_bytes)
        ids = ids.decode().split()
        deliveries, unreadable = [], {}
        for id, raw in zip(ids, messages, strict=True):
            try:
                deliveries.append(wire.decode(id, raw))
            except MessageError as error:
                unreadable[id] = str(error)
        if counts:
            by_id: dict[int | str, int] = dict(zip(ids, counts, strict=False))
            for delivery in deliveries:
                count = by_id.get(delivery.id, 1)
                delivery.attempts, delivery.suspect = wire.read_delivery_count(count)
        if unreadable:
            await self._park_unreadable(unreadable)
        return deliveries

    async def _park_unreadable(self, errors: Mapping[str, str]) -> None:
        values: list[Argument] = [each for e in errors.values() for each in (e, "", 0, "")]
        try:
            await self._link.run("settle", -1, "park", json.dumps(list(errors)), *values)
        except TransportError as error:  # they come back after the lease; their neighbours go on
            logger.error("Unreadable entries stay pending, as they cannot be parked: %s", error)
        else:
            id, reason = next(iter(errors.items()))
            logger.error("Parked %d unreadable message(s), first %s: %s", len(errors), id, reason)

    async def _settle(
        self,
        verb: str,
        deliveries: Sequence[Delivery],
        values: Callable[[Delivery], list[Argument]] | None = None,
        *,
        keep: bool = False,
    ) -> list[Delivery]:
        held = self._held
        async with self._turn:
            ours = [d for d in deliveries if held.get(d.id) is d]
            gone: set[int | str] = set()
            for start in range(0, len(ours), BATCH):
                batch = ours[start : start + BATCH]
                ids = msgspec.json.encode([d.id for d in batch])
                extra = [each for d in batch for each in values(d)] if values else []
                holding = -1 if self._unsure or start else len(held)
                answer = await self._link.run("settle", holding, verb, ids, *extra)
                gone.update(id.decode() for id in answer)
            doubtful = deliveries if gone or len(ours) < len(deliveries) else ()
            lost = [d for d in doubtful if d.id in gone or held.get(d.id) is not d]
            for id in gone if keep else [d.id for d in ours]:
                held.pop(id, None)
            return lost

    async def _tidy(self) -> None:
        await self._link.run("tidy", " ".join(map(str, self._held)))
        self._unsure = False

    async def _tidy_soon(self) -> None:
        async with self._turn:
            with suppress(TransportError):  # the next fetch tries again, and so does closing
                if self._unsure:
                    await self._tidy()
