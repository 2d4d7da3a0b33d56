"""One consumer of a group: what it takes, holds and settles."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ..._util.logs import Logger
from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import MessageError, TransportError
from ...messenger.failed import Failure
from . import wire
from .connection import Command, Connection
from .link import BATCH, Link, milliseconds
from .pace import Pace
from .permissions import WORKER, Permissions
from .recovery import Recovery

logger = Logger("nexus_trio.transports")

# A fetch that finds only busy keys reads this many entries into the index, and the next twice as
# many. Often an ack is about to free those keys, and an entry in the index costs Redis more.
_FIRST_LOOKAHEAD = 125
# Of 500 entries each. Closing must not take long, however much is queued.
_READD_ROUNDS = 40


class Consumer:
    def __init__(
        self,
        link: Link,
        recovery: Recovery,
        permissions: Permissions,
        lease: float,
        on_recall: Callable[[], None],
    ) -> None:
        self._link = link
        self._recovery = recovery
        self._permissions = permissions
        self._on_recall = on_recall
        self._pace = Pace(lease)
        # A message can come back to us under the same id, and then the older delivery is void.
        self._held: dict[int | str, Delivery] = {}
        # Keeps `_held` in step with the server.
        self._turn = asyncio.Lock()
        # The connection for all calls about `_held`, and whether `_held` was compared with what
        # the server has since that connection was made.
        self._connection: Connection | None = None
        self._has_compared = True
        # A stray is an entry under our name that is not in `_held`. A lost answer leaves some.
        self._may_have_strays = False
        self._returning: asyncio.Task[None] | None = None
        self._guarding: asyncio.Task[None] | None = None
        self._joined = False
        self._lookahead = _FIRST_LOOKAHEAD

    async def get(self, limit: int, max_bytes: int, skip: Sequence[str] = ()) -> list[Delivery]:
        while True:  # acks and renewals have their turns while this looks through a backlog
            deliveries, more = await self._get_once(min(limit, BATCH), max_bytes, skip)
            if deliveries and (self._guarding is None or self._guarding.done()):
                self._guarding = asyncio.create_task(self._guard_leases())
            if deliveries or skip or not more:
                return deliveries

    @property
    def holds_messages(self) -> bool:
        return bool(self._held)

    def is_in_step(self) -> bool:
        """False from a reconnection until the next call, which checks what we still hold."""
        return self._has_compared and self._connection in (None, self._link.connection)

    async def ack(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("ack", deliveries)

    async def reject(self, failures: Sequence[Failure]) -> list[Delivery]:
        rows = {
            f.delivery: _failure_row(f.error, f.traceback, f.delivery.attempts) for f in failures
        }
        return await self._settle("park", list(rows), rows.__getitem__)

    async def release(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("hand_back", deliveries, lambda d: _row(d, d.attempts))

    async def defer(self, deliveries: Sequence[Delivery], waited: float = 0) -> list[Delivery]:
        return await self._settle(
            "hand_back", deliveries, lambda d: _row(d, d.attempts, defer=True, waited=waited)
        )

    async def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("renew", deliveries, keep=True)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        await self._settle("record", list(attempts), lambda d: _row(d, attempts[d]), keep=True)

    async def leave(self) -> None:
        """Hand everything back, and delete our name."""
        if self._guarding is not None:
            self._guarding.cancel()
        async with self._turn:
            self._held.clear()
            if self._joined:
                await self._return_strays()
                await self._readd_for_php()
                await self._link.run("forget_consumers", "leaving")

    async def _get_once(
        self, limit: int, max_bytes: int, skip: Sequence[str]
    ) -> tuple[list[Delivery], bool]:
        async with self._turn:
            if not self._joined:
                await self._permissions.require(WORKER, self._link)
                _warn_of_risky_settings((await self._link.connect()).server)
                await self._link.run("adopt")
                self._joined = True
            await self._catch_up()
            if self._may_have_strays:
                await self._return_strays()
            await self._recovery.reclaim()
            self._may_have_strays = True
            try:
                deliveries, more = await self._fetch(limit, max_bytes, skip)
            except asyncio.CancelledError:  # there may be no next fetch to put it right
                self._returning = asyncio.create_task(self._return_strays_soon())
                raise
            self._may_have_strays = False
            for delivery in deliveries:
                self._held[delivery.id] = delivery
            return deliveries, more

    async def _catch_up(self) -> None:
        """A new connection may lead to a server that lacks our latest fetches and acks.

        Then it has entries under our name that we are done with, and lacks some that we hold.
        """
        if (connection := await self._link.connect()) is not self._connection:
            self._has_compared = self._connection is None
            self._connection = connection
        if self._has_compared:
            return
        await self._return_strays()
        if lost := await self._run_batches("renew", list(self._held.values()), None, keep=True):
            for delivery in lost:
                delivery.recalled = True
            self._on_recall()
        self._has_compared = True

    async def _fetch(
        self, limit: int, max_bytes: int, skip: Sequence[str]
    ) -> tuple[list[Delivery], bool]:
        connection, stream, began = self._connection, self._link.stream, time.monotonic()
        assert connection is not None
        before, max_bytes = connection.bytes_received, min(max_bytes, self._pace.max_bytes)
        ids, messages, notes, more = await self._link.run(
            "fetch", limit, max_bytes, msgspec.json.encode(skip), self._lookahead, on=connection
        )
        self._pace.note(connection.bytes_received - before, time.monotonic() - began)
        self._lookahead = min(2 * self._lookahead, BATCH) if more else _FIRST_LOOKAHEAD
        deliveries, unreadable = [], {}
        messages.reverse()  # to let go of each as it is read, since they may be large
        for id in ids.decode().split():
            try:
                deliveries.append(wire.decode(stream, id, messages.pop()))
            except MessageError as error:
                unreadable[id] = str(error)
        by_id = {delivery.id: delivery for delivery in deliveries} if notes else {}
        for id, count, crashes, delay, first_id in notes:
            if delivery := by_id.get(id.decode()):
                delivery.attempts, delivery.suspect = wire.read_delivery_count(count)
                delivery.crashes, delivery.delay = crashes, delay / 1000
                if first_id:
                    wire.note_first_id(delivery, stream, first_id.decode(errors="replace"))
        if unreadable:
            await self._park_unreadable(unreadable)
        return deliveries, bool(more or unreadable)

    async def _park_unreadable(self, errors: Mapping[str, str]) -> None:
        rows = [_failure_row(error, "", 0) for error in errors.values()]
        try:
            await self._run_on_held("park", -1, list(errors), rows)
        except TransportError as error:  # they come back after the lease; their neighbours go on
            logger.error("Unreadable entries stay pending, as they cannot be parked: %s", error)
        else:
            id, reason = next(iter(errors.items()))
            logger.error("Parked %d unreadable message(s), first %s: %s", len(errors), id, reason)

    async def _settle(
        self,
        script: str,
        deliveries: Sequence[Delivery],
        row: Callable[[Delivery], Sequence[Any]] | None = None,
        *,
        keep: bool = False,
    ) -> list[Delivery]:
        async with self._turn:
            if self._held:
                await self._catch_up()
            return await self._run_batches(script, deliveries, row, keep=keep)

    async def _run_batches(
        self,
        script: str,
        deliveries: Sequence[Delivery],
        row: Callable[[Delivery], Sequence[Any]] | None,
        *,
        keep: bool,
    ) -> list[Delivery]:
        held, is_sure = self._held, self._has_compared and not self._may_have_strays

        # `holding` is how many we hold in all, or -1 if that is in doubt: see holding.lua.
        async def run(batch: list[Delivery], holding: int, *spares: bytes) -> list[str]:
            rows = list(map(row, batch)) if row else []
            ids = [d.id for d in batch]
            not_ours, trimmed = await self._run_on_held(script, holding, ids, rows, *spares)
            gone.update(not_ours)
            return trimmed

        ours = [d for d in deliveries if held.get(d.id) is d]
        gone: set[int | str] = set()
        for start in range(0, len(ours), BATCH):
            holding = len(held) - (0 if keep else start) if is_sure else -1
            # The script copies entries itself, except those that have left the stream.
            if trimmed := await run(ours[start : start + BATCH], -1 if gone else holding):
                batch = [held[id] for id in trimmed]
                await run(batch, -1, *map(_spare_copy, batch))
        doubtful = deliveries if gone or len(ours) < len(deliveries) else ()
        lost = [d for d in doubtful if d.id in gone or held.get(d.id) is not d]
        for id in gone if keep else [d.id for d in ours]:
            held.pop(id, None)
        return lost

    async def _run_on_held(
        self,
        script: str,
        holding: int,
        ids: Sequence[int | str],
        rows: Sequence[Any],
        *spares: bytes,
    ) -> tuple[list[str], list[str]]:
        args: Command = (holding, msgspec.json.encode(ids), msgspec.json.encode(rows), *spares)
        while (answer := await self._link.run(script, *args, on=self._connection)) is None:
            pass  # requeued messages that nobody has read go first
        lost, trimmed, moved = ([id.decode() for id in each] for each in answer)
        for old, new in zip(moved[::2], moved[1::2], strict=True):
            self._held[new] = delivery = self._held.pop(old)
            delivery.id = new
        return lost, trimmed

    async def _guard_leases(self) -> None:
        """Renew soon after the server's clock jumps, since a new worker would find us overdue."""
        recovery = self._recovery
        steps = recovery.clock.steps_seen
        while self._held:
            await asyncio.sleep(recovery.interval)
            with suppress(TransportError):  # the worker's own calls report an outage
                await recovery.survey()
                if (seen := recovery.clock.steps_seen) != steps or not self.is_in_step():
                    await self.renew(list(self._held.values()))
                    steps = seen

    async def _readd_for_php(self) -> None:
        after = b"0-0"
        for _ in range(_READD_ROUNDS):
            if not (after := await self._link.run("readd", after)):
                break

    async def _return_strays(self) -> None:
        while await self._link.run("return_strays", " ".join(map(str, self._held))):
            pass
        self._may_have_strays = False

    async def _return_strays_soon(self) -> None:
        async with self._turn:
            with suppress(TransportError):  # the next fetch tries again, and so does closing
                if self._may_have_strays:
                    await self._return_strays()


def _warn_of_risky_settings(server: Mapping[str, str]) -> None:
    policy = server.get("maxmemory_policy", "")
    if policy.startswith("allkeys") and server.get("maxmemory") != "0":
        logger.warning(
            "Redis may delete the whole queue when it is full: set its maxmemory-policy to "
            "noeviction, in place of %s", policy,
        )  # fmt: skip
    # Managed services often keep replicas in place of that file.
    if server.get("aof_enabled") == "0" and server.get("connected_slaves") == "0":
        logger.warning(
            "Redis has no replica and no append-only file, so if it crashes, it loses the messages "
            "since its last snapshot: set its appendonly to yes"
        )


def _row(
    delivery: Delivery, attempts: int, *, defer: bool = False, waited: float = 0
) -> Sequence[Any]:
    count = wire.delivery_count(attempts, delivery.suspect)
    delay = milliseconds(max(0, delivery.delay - waited))
    return count, delivery.crashes, delay, delivery.type_name or "", defer


def _failure_row(error: str, traceback: str, attempts: int) -> tuple[str, str, int]:
    error, traceback = (t.encode(errors="backslashreplace").decode() for t in (error, traceback))
    return error, traceback, attempts


def _spare_copy(d: Delivery) -> bytes:
    return wire.encode(Outgoing(d.body, d.headers, d.key, d.message_id, d.sent_at))
