"""Telling the broker how messages ended. It goes on through restarts and cancellation."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import trio

from ..._util.throttle import ThrottledLog
from ...actors.ref import ActorRef
from ...lifecycle.watchdog import AttemptsFailed, LifecycleWatchdog, MessagesProcessed
from ..envelope import Delivery
from ..events import MessageConsumed, MessageDeadLettered, MessageParked, MessageRejected
from ..routing import Tellable
from .held import Held
from .leases import Leases
from .outbox import Outbox
from .trials import Trials

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

logger = logging.getLogger("nexus_trio.messenger")

FLUSH_SECONDS = 2


class Settler:
    """One outbox for each kind of settlement, so that a broken failed store stops no acks."""

    def __init__(self, dispatcher: Dispatcher, listener: Tellable | None) -> None:
        self._dispatcher = dispatcher
        self._receiver = dispatcher.contact
        self._listener = listener
        self._log = log = ThrottledLog(logger, "broker errors")
        self.leases = Leases(dispatcher, log)
        self.acks = Outbox("ack", self._ack, log)
        self.parks = Outbox("park", self._park, log, ordered=False)
        self.rejections = Outbox("park", self._reject, log, ordered=False)
        self.releases = Outbox("hand back", self._release, log)
        self.trials = Trials(dispatcher, log)
        self._reports = Outbox("report to the listener", self._report, log)
        self._outboxes: list[Outbox[Any]] = [
            self.acks, self.parks, self.rejections, self.releases, self.trials.outbox,
            self.trials.accusations, self._reports,
        ]  # fmt: skip
        self._shield = trio.CancelScope(shield=True)
        self._finishing = False

    async def run(self) -> None:
        with self._shield:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.leases.keep)
                nursery.start_soon(self.leases.watch)
                nursery.start_soon(self.leases.answer_recalls)
                for outbox in self._outboxes:
                    nursery.start_soon(outbox.run, self._end_if_done)
        self._log.flush()
        self._dispatcher.log.flush()
        if left := len(self._dispatcher.held):
            logger.warning(
                "%s stopped with %d message(s) unsettled; the broker will deliver them again",
                self._dispatcher.path, left,
            )  # fmt: skip

    def finish(self) -> None:
        """Have `run` return once all is settled, or when the time for that is up."""
        self._finishing = True
        self._shield.deadline = trio.current_time() + FLUSH_SECONDS
        for outbox in self._outboxes:
            outbox.hurry()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._finishing and not self._dispatcher.held and not self._reports.items:
            self._shield.cancel()

    # Settlements

    async def _ack(self, batch: list[Held]) -> None:
        dispatcher = self._dispatcher
        acked = self._forget(batch, await self._receiver.ack([held.delivery for held in batch]))
        dispatcher.window.finished(len(batch), trio.current_time())
        dead = dispatcher.dead_letter_outlet
        self._count_processed(sum(h.outlet is not dead for h in batch) if dead else len(batch))
        dead_lettered = sum(held.outlet is dead for held in acked) if dead else 0
        dispatcher.telemetry.count("messages.dead_lettered", dead_lettered)
        dispatcher.telemetry.count("messages.consumed", len(acked) - dead_lettered)
        if dispatcher.events is not None or dispatcher.system.events is not None:
            for held in acked:
                self._emit(
                    MessageDeadLettered(held.message)
                    if held.outlet is dead
                    else MessageConsumed(held.message, held.outlet.target.path)
                )

    async def _park(self, batch: list[Held]) -> None:
        for held in await self._store_failures(batch, "messages.parked"):
            self._emit(MessageParked(held.message, held.failure.error, held.delivery.attempts))
        self._count_processed(len(batch))

    async def _reject(self, batch: list[Held]) -> None:
        for held in await self._store_failures(batch, "messages.rejected"):
            self._emit(MessageRejected(held.message))

    async def _store_failures(self, batch: list[Held], counter: str) -> list[Held]:
        dispatcher = self._dispatcher
        lost = await self._receiver.reject([held.failure for held in batch])
        for held in batch:
            dispatcher.order.leave(held)
        dispatcher.aside -= len(batch)
        dispatcher.window.finished(len(batch), trio.current_time())
        stored = self._forget(batch, lost)
        dispatcher.group.parked += len(stored)
        dispatcher.telemetry.count(counter, len(stored))
        return stored

    async def _release(self, batch: list[Held]) -> None:
        lost = await self._receiver.release([held.delivery for held in batch])
        self._dispatcher.aside -= len(batch)
        self._dispatcher.telemetry.count("messages.released", len(self._forget(batch, lost)))

    def _forget(self, batch: list[Held], lost: Sequence[Delivery]) -> list[Held]:
        """The broker has answered for `batch`. Returns those for which it took our word."""
        dispatcher, group = self._dispatcher, self._dispatcher.group
        holdings, size = dispatcher.held, 0
        for held in batch:
            del holdings[held]
            size += len(held.delivery.body or b"")
            if held.delivery.key is not None:  # the broker may have kept its successor from us
                dispatcher.freed_a_key, dispatcher.ran_dry = True, False
        dispatcher.held_bytes -= size
        # A successor may now begin a batch, which only another empty fetch would flush.
        if group.flush_when_dry or (dispatcher.freed_a_key and not holdings):
            dispatcher.idle_wait.cancel()
        if group.on_trial is not None and group.on_trial in batch:
            group.on_trial = None
        group.advance()
        group.changed()
        if not lost:
            return batch
        dispatcher.telemetry.count("settlements.dropped", len(lost))
        self._log.log(
            logging.WARNING, "%d message(s) were no longer ours to settle, and may be repeated",
            len(lost),
        )  # fmt: skip
        gone = set(lost)
        return [held for held in batch if held.delivery not in gone]

    def _emit(self, event: object) -> None:
        self._dispatcher.system.emit(event, self._dispatcher.events)

    # Reports

    def _count_processed(self, count: int) -> None:
        self._dispatcher.group.processed += count
        if count and self._listener is not None:
            self._reports.put(MessagesProcessed(count))

    def report_failed_attempt(self) -> None:
        listener = self._listener
        if isinstance(listener, ActorRef) and isinstance(listener.behavior, LifecycleWatchdog):
            self._reports.put(AttemptsFailed(1))

    async def _report(self, reports: list[MessagesProcessed | AttemptsFailed]) -> None:
        for kind in (MessagesProcessed, AttemptsFailed):
            count = sum(report.count for report in reports if isinstance(report, kind))
            if count and self._listener is not None and getattr(self._listener, "accepting", True):
                await self._listener.tell(kind(count))
