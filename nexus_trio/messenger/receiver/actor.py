"""The behavior that ties the stages together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..._util.backoff import Backoff
from ..._util.errors import ConfigurationError
from ..._util.nurseries import open_plain_nursery
from ...actors.context import ActorContext
from ...actors.events import EventListener
from ...actors.ref import ActorRef
from ...actors.supervision import Directive, Supervision
from ...actors.system import ActorSystem
from ..errors import TargetStoppedError
from ..routing import MessageRouter, Target, Tellable
from ..transport import Receiver
from .config import ReceiverActorConfig
from .dispatcher import Dispatcher
from .group import ReceiverGroup
from .intake import take_in


def _decide(error: Exception) -> Directive:
    hopeless = isinstance(error, TargetStoppedError | ConfigurationError)
    return Directive.ESCALATE if hopeless else Directive.RESTART


class ReceiverActor:
    """A behavior that takes messages from `receiver`, routes them, and acks each when handled.

    `dead_letters` gets unroutable messages under `UnroutablePolicy.DEAD_LETTERS`; without it they
    are parked. `processed_listener`, usually a watchdog, is told `MessagesProcessed(count)`.
    `events` is given this receiver's events, as the system's listener is. Receivers that share a
    `group` share its limits; among those with a `rank`, one works only while no lower number does.
    """

    #: A broker that has gone away is waited for.
    supervision = Supervision(
        max_restarts=None, backoff=Backoff(delay=0.1, max_delay=5), decide=_decide
    )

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
        self.receiver = receiver
        self.router = router
        self.config = config or ReceiverActorConfig.default()
        self.dead_letters = dead_letters
        self.processed_listener = processed_listener
        self.events = events
        self.group = group
        self.rank = rank
        self._dispatchers: dict[ActorRef[Any], Dispatcher] = {}

    async def __call__(self, ctx: ActorContext[Any]) -> None:
        ctx.nursery.start_soon(take_in, self._dispatchers[ctx.self])
        async for message in ctx:  # it takes no messages; the loop ends when it is told to stop
            ctx.system.dead_letters.offer(message)

    @asynccontextmanager
    async def lifetime(self, ref: ActorRef[Any], system: ActorSystem) -> AsyncIterator[None]:
        """Hold leases, pending acks and key order around all of the actor's runs."""
        group = self.group or ReceiverGroup()
        dispatcher = self._dispatchers[ref] = Dispatcher(
            ref.path, system, self.receiver, self.router, self.config, group,
            self.dead_letters, self.processed_listener, self.events, self.rank,
        )  # fmt: skip
        group.members.append(dispatcher)
        group.telemetries.append(dispatcher.telemetry)
        try:
            async with open_plain_nursery() as nursery:
                dispatcher.nursery = nursery
                nursery.start_soon(dispatcher.settler.run)  # shielded
                nursery.start_soon(dispatcher.timer.run)
                if dispatcher.priority is not None:
                    dispatcher.priority.review()
                    nursery.start_soon(dispatcher.priority.watch_broker)
                try:
                    with system.on_shutdown(dispatcher.close):
                        yield
                    dispatcher.close()
                    await dispatcher.wait_none_running()
                finally:
                    dispatcher.close()
                    dispatcher.settler.finish()
                    nursery.cancel_scope.cancel()
        finally:
            group.leave(dispatcher)
            del self._dispatchers[ref]
