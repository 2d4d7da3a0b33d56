"""Looking into a queue and emptying it, on a connection that no sender or worker waits for."""

from ...messenger.queued import OnRemoved, QueuedMessage, QueueState
from ...messenger.transport import TransportStatistics
from .batch import storable
from .installation import PURGE, STATS, Installation
from .link import Link

_LARGEST_ID = 2**63 - 1


class OnCall:
    def __init__(self, link: Link, installation: Installation, queue: str) -> None:
        self._link = link
        self._installation = installation
        self._queue = queue

    async def oldest_age(self) -> float:
        schema = await self._schema_for(STATS)
        [age] = await self._link.call(
            f"""SELECT greatest(date_part('epoch', now() - min(since)), 0)
            FROM {schema}.nexus_first_ready(%s, NULL, 1)""",
            [self._queue],
        )
        return float(age)

    async def statistics_by_type(self) -> dict[str | None, TransportStatistics]:
        schema = await self._schema_for(STATS)
        rows = await self._link.call_for_rows(
            f"SELECT * FROM {schema}.nexus_count_by_type(%s)", [self._queue]
        )
        return {type or None: TransportStatistics(*counts) for type, *counts in rows}

    async def peek(
        self, state: QueueState, type: str | None, limit: int, max_bytes: int
    ) -> list[QueuedMessage]:
        schema = await self._schema_for(STATS)
        rows = await self._link.call_for_rows(
            f"SELECT * FROM {schema}.nexus_peek(%s, %s, %s, %s, %s)",
            (self._queue, state, type and storable(type), min(limit, _LARGEST_ID), max_bytes),
            size=2 * max_bytes,  # in hexadecimal
        )
        return [
            QueuedMessage(
                message_id=id, type=name or None, state=state, sent_at=sent_at,
                due=due if state == "delayed" else None, attempts=attempts, key=key, body=body,
            )
            for id, name, sent_at, due, attempts, key, body in rows
        ]  # fmt: skip

    async def purge(self, type: str | None, on_removed: OnRemoved) -> None:
        schema = await self._schema_for(PURGE)
        start = _LARGEST_ID
        while start is not None:
            deleted, start = await self._link.call(
                f"SELECT * FROM {schema}.nexus_purge(%s, %s, %s)",
                (self._queue, type and storable(type), start),
                then=f"SELECT {schema}.nexus_flush()",
            )
            on_removed(deleted)

    async def _schema_for(self, role: str) -> str:
        await self._installation.require(role, self._link)
        return self._installation.prefix
