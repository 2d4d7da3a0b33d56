"""The behavior, and its task tree."""

from collections.abc import Callable
from typing import Any

import trio

from ..._util.backoff import Backoff
from ..._util.errors import ConfigurationError
from ..._util.nurseries import open_plain_nursery
from ...actors.events import EventListener
from ...actors.supervision import Directive, Supervision
from ...actors.supervisor import restart_in_place
from ...actors.system import ActorContext
from ..errors import TargetStoppedError
from ..routing import MessageRouter, Target, Tellable
from ..state import keep_pruning
from ..transport import Receiver
from .config import ReceiverActorConfig
from .fetcher import Fetcher
from .group import ReceiverGroup
from .intake import Intake, Wiring
from .rules.stages import RUNNING
from .scheduler import Scheduler

#: How long the last settlements may take, even under cancellation.
FLUSH_SECONDS = 2


def _decide(error: Exception) -> Directive:
    hopeless = isinstance(error, TargetStoppedError | ConfigurationError)
    return Directive.ESCALATE if hopeless else Directive.RESTART


#: A broker that has gone away is waited for.
_SUPERVISION = Supervision(max_restarts=None, backoff=Backoff(0.1, max_delay=5), decide=_decide)


class ReceiverActor:
    """A behavior that takes messages from `receiver`, routes them, and acks each when handled.

    `dead_letters` gets unroutable messages under `UnroutablePolicy.DEAD_LETTERS`; without it they
    are parked. `processed_listener`, usually a watchdog, is told `MessagesProcessed(count)`.
    `events` is given this receiver's events, as the system's listener is. Receivers that share a
    `group` share its limits; among those with a `rank`, one works only while no lower number does.
    """

    def __init__(
        self,
        receiver: Receiver,
        router: MessageRouter,
        config: ReceiverActorConfig | None = None,
        *,
        dead_letters: Target | None = None,
        processed_listener: Tellable | None = None,
        events: EventListener | None = None,
        group: ReceiverGroup | None = None,
        rank: int | None = None,
    ) -> None:
        config = config or ReceiverActorConfig.default()
        self._wiring = Wiring(
            receiver, router, config, dead_letters, processed_listener, events, rank
        )
        self._group = group

    async def __call__(self, ctx: ActorContext[Any]) -> None:
        group = self._group or ReceiverGroup()
        scheduler = group.scheduler
        async with open_plain_nursery() as nursery:
            intake = scheduler.join(ctx.self.path, self._wiring, ctx.system.reporter, nursery)
            group.fetchers.append(fetcher := Fetcher(scheduler, intake))
            settling = _Settling(scheduler, intake)
            nursery.start_soon(settling.run)
            nursery.start_soon(_keep_time, scheduler, intake)
            nursery.start_soon(fetcher.pause_watch.run)
            if intake.broker.state is not None:
                nursery.start_soon(keep_pruning, intake.broker.state)
            if intake.rank is not None:
                nursery.start_soon(fetcher.watch_broker)
            try:
                with ctx.system.on_shutdown(lambda: scheduler.close(intake)):
                    await _fetch_until_stopped(ctx, fetcher.run)
                scheduler.close(intake)
                while intake.count(RUNNING):
                    await intake.wait_changed()
            finally:
                scheduler.close(intake)
                settling.finish()
                nursery.cancel_scope.cancel()


async def _fetch_until_stopped(ctx: ActorContext[Any], fetch: Callable[[], Any]) -> None:
    """Only the fetching is restarted, so leases, pending acks and key order outlive a restart."""
    async with open_plain_nursery() as nursery:
        nursery.start_soon(restart_in_place, fetch, _SUPERVISION, name="fetcher")
        async for message in ctx:  # it takes no messages; the loop ends when it is told to stop
            ctx.system.dead_letters.offer(message)
        nursery.cancel_scope.cancel()


async def _keep_time(scheduler: Scheduler, intake: Intake) -> None:
    """The one task that keeps time for a receiver, however many of its messages wait."""
    while True:
        await intake.timer.wait_until(scheduler.catch_up(intake))


class _Settling:
    """The tasks that talk to the broker about held messages. A cancellation does not end them."""

    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._scheduler = scheduler
        self._intake = intake
        self._batchers = [*intake.broker.batchers.values(), intake.reports.batcher]
        self._shield = trio.CancelScope(shield=True)
        self._finishing = False

    async def run(self) -> None:
        intake = self._intake
        try:
            with self._shield:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(intake.leases.keep)
                    nursery.start_soon(intake.leases.watch)
                    nursery.start_soon(self._answer_recalls)
                    for batcher in self._batchers:
                        nursery.start_soon(batcher.run, self._end_if_done)
        finally:
            intake.telemetry.finish(intake.path, unsettled=len(intake.jobs))
            self._scheduler.leave(intake)
            for batcher in self._batchers:
                batcher.items.clear()

    def finish(self) -> None:
        """Have `run` return once all is settled, or when the time for that is up."""
        self._finishing = True
        self._shield.deadline = trio.current_time() + FLUSH_SECONDS
        for batcher in self._batchers:
            batcher.hurry()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._finishing and not self._intake.jobs and not self._intake.reports.batcher.items:
            self._shield.cancel()

    async def _answer_recalls(self) -> None:
        failures = 0
        while True:
            try:
                await self._intake.broker.receiver.wait_recalled()
            except Exception as error:
                self._intake.fail(error)
                await trio.sleep(_SUPERVISION.backoff.after(failures := failures + 1))
            else:
                failures = 0
            self._scheduler.answer_recall(self._intake)
