"""What happens next to each message that a receiver holds. Nothing here waits for I/O."""

import logging
from collections.abc import Sequence
from typing import Any

import trio

from ..._util.errors import NexusError, bare, describe
from ..._util.throttle import ThrottledLog
from ..._util.wakeup import Wakeup
from ...actors.events import EventListener
from ...actors.mailbox import EnqueueResult
from ...actors.ref import ActorRef
from ...actors.system import ActorSystem
from ..errors import TargetStoppedError
from ..events import MessageRetried
from ..failed import Failure
from ..retry import RetryAfter, RetryPolicy, UnrecoverableError, root_cause
from ..routing import MapMessageRouter, MessageRouter, Target, Tellable
from ..transport import Receiver
from .config import AckPolicy, ReceiverActorConfig, UnroutablePolicy
from .contact import Contact
from .group import ReceiverGroup
from .held import OFFERED, READY, RUNNING, SETTLING, WAITING, Held
from .order import KeyOrder
from .outlets import Outlets
from .priority import Priority
from .settler import Settler
from .telemetry import Telemetry
from .timer import Timer
from .window import Window

logger = logging.getLogger("nexus_trio.messenger")


class Dispatcher:
    """All that a `ReceiverActor` holds. It outlives the actor's restarts."""

    nursery: trio.Nursery

    def __init__(
        self,
        path: str,
        system: ActorSystem,
        receiver: Receiver,
        router: MessageRouter,
        config: ReceiverActorConfig,
        group: ReceiverGroup,
        dead_letters: Target | None,
        processed_listener: Tellable | None,
        events: EventListener | None,
        rank: int | None,
    ) -> None:
        self.path = path
        self.system = system
        self.receiver = receiver
        self.contact = Contact(receiver)
        self.config = config
        self.group = group
        self.events = events
        self.log = ThrottledLog(logger, "message failures")
        self.telemetry = Telemetry(system, receiver.attributes)
        self.window = Window()
        self.priority = None if rank is None else Priority(self, rank)
        self.order = KeyOrder(group)
        self.timer = Timer(self)
        self.outlets = Outlets(self)
        self.settler = Settler(self, processed_listener)
        self.trials = self.settler.trials

        self.held: dict[Held, None] = {}
        self.held_bytes = 0
        #: How many of them take no place in the window: waiting, being parked or handed back.
        self.aside = 0
        #: Whether the last fetch found nothing, and no key has been let go since it began.
        self.ran_dry = False
        self.freed_a_key = False
        self.closed = False
        #: The error that the actor has yet to raise.
        self.fatal: NexusError | None = None
        self.room_wakeup = Wakeup()
        #: Around the intake's wait for news from the broker.
        self.idle_wait = trio.CancelScope()

        self.router = router
        self.find_route = router.find if isinstance(router, MapMessageRouter) else None
        routes = router.routes if isinstance(router, MapMessageRouter) else ()
        self.has_route_keys = any(route.key for route in routes)
        for route in routes:
            self.outlets.get(route.target)
        self.dead_letter_outlet = None
        if dead_letters is not None and config.unroutable_policy is UnroutablePolicy.DEAD_LETTERS:
            self.dead_letter_outlet = self.outlets.make(dead_letters, AckPolicy.ON_ENQUEUE)

    # The outcomes

    def ack(self, held: Held) -> None:
        group = self.group
        held.stage = SETTLING
        group.out -= 1
        if self.priority is not None:
            self.priority.left_line(held)
        if held.outlet is self.dead_letter_outlet:
            group.budget += 1
            self.telemetry.close_span(held, "dead_lettered")
        elif held.span is not None:
            self.telemetry.close_span(held, "acked")
        self.settler.acks.put(held)
        if held.in_lanes:
            self.order.leave(held)
        if held.charged:
            self.trials.passed(held)
        if group.line:
            group.advance()
        if self.closed:
            self.room_wakeup.set()

    def fail(self, held: Held, error: BaseException) -> None:
        error, cause = bare(error), root_cause(error)
        delivery, policy = held.delivery, self.retry_policy(held)
        wait: float | None
        if isinstance(cause, RetryAfter):
            wait = cause.seconds
        else:
            delivery.attempts += 1
            held.batch_limit = 1
            final = isinstance(cause, UnrecoverableError)
            wait = None if final else policy.wait_after(delivery.attempts)
            self.log.log(
                logging.ERROR if wait is None else logging.WARNING,
                "%s %s failed on attempt %d of %d, and %s: %s",
                type(held.message).__name__, delivery.id, delivery.attempts, policy.max_retries + 1,
                "is parked" if wait is None else f"is retried in {wait:.3g} s", describe(error),
                error=error,
            )  # fmt: skip

        if wait is None:
            self.telemetry.close_span(held, "failed", error)
            self.park(held, Failure.from_error(delivery, error))
        else:
            self.telemetry.close_span(held, "retried", error)
            self.telemetry.count("messages.retried")
            self.system.emit(
                MessageRetried(held.message, error, delivery.attempts, wait), self.events
            )
            delivery.suspect = False  # it came to an end, so it did not kill the process
            self._wait(held, wait)
        if not isinstance(cause, RetryAfter):
            self.settler.report_failed_attempt()
            self.group.count_failed_attempt()
        self.group.advance()

    def retry_policy(self, held: Held) -> RetryPolicy:
        route = self.find_route and self.find_route(held.message)
        return route.retry if route and route.retry else self.config.retry

    def park(self, held: Held, failure: Failure) -> None:
        """The last attempt is over. Its lanes stay blocked until the copy is safe."""
        held.failure = failure
        self.set_aside(held, SETTLING)
        if held.outlet is self.dead_letter_outlet:
            self.settler.rejections.put(held)
        else:
            self.group.budget -= 1  # it counts as processed
            self.settler.parks.put(held)

    def try_again(self, held: Held, wait: float, outcome: str) -> None:
        """Offer it again later, with no attempt used."""
        self.telemetry.close_span(held, outcome)
        self._wait(held, wait)
        self.timer.wakeup.set()

    def set_waiting(self, held: Held) -> None:
        """Keep it until its `unblock` is called."""
        self.telemetry.close_span(held, "released")
        self.set_aside(held, WAITING)
        held.blockers += 1

    def _wait(self, held: Held, seconds: float) -> None:
        if self.closed or held.delivery.recalled:
            self.hand_back(held)
            return
        self.set_waiting(held)
        self.timer.unblock_after(held, seconds)
        self.window.finished(1, trio.current_time())
        if self.group.on_trial is held:
            self.trials.acquit(held)

    def reroute(self, held: Held) -> None:
        """Its actor has stopped for good. The router may have another by now."""
        stopped = held.outlet.target
        try:
            target = self.router.route(held.envelope)
            outlet = self.outlets.get(target) if target is not None else None
        except Exception as error:
            self.fail(held, error)
            return
        if outlet is not None and getattr(target, "accepting", True):
            held.outlet = outlet
            self.try_again(held, 0, "released")
        else:
            self.give_up(held, stopped)

    def give_up(self, held: Held, stopped: ActorRef[Any]) -> None:
        self.telemetry.refused(held, EnqueueResult.DROPPED)
        self.hand_back(held)
        self.hand_back_unstarted(list(self.held))  # or the next of its key would overtake it
        if self.path.startswith(stopped.path + "/"):
            self.close()  # the target is our own ancestor, so we are about to be stopped too
        elif not self.closed:
            self.fatal = TargetStoppedError(
                f"{self.path} has messages for {stopped.path}, which has stopped for good; "
                "they were handed back to the broker"
            )
            self.idle_wait.cancel()

    def hand_back(self, held: Held) -> None:
        self.telemetry.close_span(held, "released")
        self.set_aside(held, SETTLING)
        self.settler.releases.put(held)
        self.order.leave(held)

    def set_aside(self, held: Held, stage: str) -> None:
        """Take it out of the window, and give back its share of the budget."""
        if held.stage is OFFERED or held.stage is RUNNING:
            self.group.out -= 1
            self.group.budget += 1
        if held.stage is not WAITING:
            self.aside += 1
        held.stage = stage
        if self.priority is not None:
            self.priority.left_line(held)
        self.group.changed()

    # Stopping

    def close(self) -> None:
        """Stop the intake, and hand back whatever no actor has started."""
        self.closed = True
        self.hand_back_unstarted(list(self.held))
        self.outlets.flush()
        self.room_wakeup.set()
        self.idle_wait.cancel()

    def hand_back_unstarted(self, candidates: Sequence[Held]) -> None:
        for held in candidates:
            if held.stage is not RUNNING and held.stage is not SETTLING:
                self.hand_back(held)
        line = self.group.line
        still_ready = [held for held in line if held.stage is READY]
        line.clear()
        line.extend(still_ready)
        self.timer.wakeup.set()

    async def wait_none_running(self) -> None:
        while any(held.stage is RUNNING for held in self.held):
            await self.room_wakeup.wait()
