"""What happens next to each message that a receiver holds. Only `keep_time` ever waits."""

import heapq
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import trio

from ...actors.errors import NexusError, bare, describe
from ...actors.events import EventListener
from ...actors.mailbox import EnqueueResult
from ...actors.ref import ActorRef
from ...actors.system import ActorSystem
from ...actors.throttle import ThrottledLog
from ...actors.wakeup import Wakeup
from ..envelope import Delivery, Envelope, Tombstone, UnknownMessage, text_or_bytes
from ..errors import TargetStoppedError, UnknownTypeError
from ..events import MessageRetried
from ..failed import Failure
from ..retry import RetryAfter, RetryPolicy, UnrecoverableError, root_cause
from ..routing import MapMessageRouter, MessageRouter, Target, Tellable
from ..transport import Receiver, too_large
from .config import AckPolicy, ReceiverActorConfig, UnroutablePolicy
from .contact import Contact
from .group import ReceiverGroup
from .held import OFFERED, READY, RUNNING, SETTLING, WAITING, Held
from .order import KeyOrder
from .outlets import Outlets
from .priority import Priority
from .settler import Settler
from .telemetry import Telemetry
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
        self.timer_wakeup = Wakeup()
        #: Around the intake's wait for news from the broker.
        self.idle_wait = trio.CancelScope()

        self._router = router
        self._retries: list[tuple[float, int, Held]] = []  # a heap
        self._tie_breaker = itertools.count()
        self._timer = trio.CancelScope()
        self._find_route = router.find if isinstance(router, MapMessageRouter) else None
        routes = router.routes if isinstance(router, MapMessageRouter) else ()
        self._has_route_keys = any(route.key for route in routes)
        for route in routes:
            self.outlets.get(route.target)
        self.dead_letter_outlet = None
        if dead_letters is not None and config.unroutable_policy is UnroutablePolicy.DEAD_LETTERS:
            self.dead_letter_outlet = self.outlets.make(dead_letters, AckPolicy.ON_ENQUEUE)

    # On the way in

    def admit(self, deliveries: Sequence[Delivery]) -> None:
        """Decode and route what was fetched, and put it in line."""
        self.telemetry.refresh()
        decode, size_limit = self.receiver.serializer.decode, self.receiver.max_message_size
        route, outlets, line = self._router.route, self.outlets.known, self.group.line
        aside, priority = self.aside, self.priority
        for delivery in deliveries:
            held = Held(self, delivery)
            self.held[held] = None
            body = delivery.body or b""
            self.held_bytes += len(body)
            if self.closed or self.fatal is not None or delivery.recalled:
                self.hand_back(held)
                continue
            try:
                if len(body) > size_limit:
                    raise too_large(body, size_limit)
                if delivery.body is None:
                    held.message = message = Tombstone(text_or_bytes(delivery.key))
                else:
                    held.message = message = decode(body, delivery.headers)
                target = route(Envelope(message, delivery))
                if target is None:
                    raise UnknownTypeError(f"no route for {type(message).__name__}")
                held.outlet = outlets.get(id(target)) or self.outlets.get(target)
                if self._has_route_keys:
                    held.route_key = self._route_key(message)
            except Exception as error:
                self._reject(held, error)
                continue
            if delivery.key is not None or held.route_key is not None:
                self.order.join(held)
            if held.blockers:
                held.stage = WAITING
                self.aside += 1
                if priority is not None:
                    priority.waits_for_key(held)
            else:
                line.append(held)
                if priority is not None:
                    priority.lined_up(held)
        self.group.advance()
        if self.aside > aside:
            self.outlets.nudge()

    def _route_key(self, message: object) -> Any:
        route = self._find_route and self._find_route(message)
        key = route.key(message) if route and route.key else None
        hash(key)  # fail here, where it parks only this message
        return key

    def _reject(self, held: Held, error: Exception) -> None:
        """The message is unroutable or undecodable."""
        delivery = held.delivery
        if not hasattr(held, "message"):
            held.message = UnknownMessage(delivery.headers.get("type"), delivery.body)
        if isinstance(error, UnknownTypeError) and self.dead_letter_outlet is not None:
            held.outlet = self.dead_letter_outlet
            self.group.line.append(held)
            return
        self.log.log(
            logging.WARNING, "Message %s is parked unhandled: %s", delivery.id, describe(error),
            error=error,
        )  # fmt: skip
        self.telemetry.open_span(held)
        self.telemetry.close_span(held, "rejected", error)
        ours = isinstance(error, NexusError)
        held.failure = (
            Failure(delivery, describe(error)) if ours else Failure.from_error(delivery, error)
        )
        self._set_aside(held, SETTLING)
        self.settler.rejections.put(held)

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
        route = self._find_route and self._find_route(held.message)
        return route.retry if route and route.retry else self.config.retry

    def park(self, held: Held, failure: Failure) -> None:
        """The last attempt is over. Its lanes stay blocked until the copy is safe."""
        held.failure = failure
        self._set_aside(held, SETTLING)
        if held.outlet is self.dead_letter_outlet:
            self.settler.rejections.put(held)
        else:
            self.group.budget -= 1  # it counts as processed
            self.settler.parks.put(held)

    def try_again(self, held: Held, wait: float, outcome: str) -> None:
        """Offer it again later, with no attempt used."""
        self.telemetry.close_span(held, outcome)
        self._wait(held, wait)
        self.timer_wakeup.set()

    def set_waiting(self, held: Held) -> None:
        """Keep it until its `unblock` is called."""
        self.telemetry.close_span(held, "released")
        self._set_aside(held, WAITING)
        held.blockers += 1

    def _wait(self, held: Held, seconds: float) -> None:
        if self.closed or held.delivery.recalled:
            self.hand_back(held)
            return
        self.set_waiting(held)
        due = trio.current_time() + seconds
        heapq.heappush(self._retries, (due, next(self._tie_breaker), held))
        self._timer.deadline = min(self._timer.deadline, due)
        self.window.finished(1, trio.current_time())
        if self.group.on_trial is held:
            self.trials.acquit(held)

    def reroute(self, held: Held) -> None:
        """Its actor has stopped for good. The router may have another by now."""
        stopped = held.outlet.target
        try:
            target = self._router.route(held.envelope)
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
        self._set_aside(held, SETTLING)
        self.settler.releases.put(held)
        self.order.leave(held)

    def _set_aside(self, held: Held, stage: str) -> None:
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
        self.timer_wakeup.set()

    async def wait_none_running(self) -> None:
        while any(held.stage is RUNNING for held in self.held):
            await self.room_wakeup.wait()

    # Time

    def blocked_changed(self) -> None:
        due = trio.current_time() + self.config.poll_interval
        self._timer.deadline = min(self._timer.deadline, due)

    async def keep_time(self) -> None:
        """Offer again what was refused, and what has waited out its delay."""
        while True:
            due = self._retries[0][0] if self._retries else math.inf
            with trio.move_on_at(due) as self._timer:
                if self.outlets.blocked:
                    self.blocked_changed()
                await self.timer_wakeup.wait()
            self.outlets.offer_again()
            now = trio.current_time()
            while self._retries and self._retries[0][0] <= now:
                heapq.heappop(self._retries)[2].unblock()
            self.group.advance()
            self.room_wakeup.set()
