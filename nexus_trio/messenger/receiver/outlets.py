"""The last step to each kind of target, and what waits there when it is refused."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from opentelemetry.context import attach, detach

from ...actors.mailbox import EnqueueResult
from ...actors.parcel import Parcel
from ...actors.ref import ActorRef
from ..routing import Target, require_target
from .config import AckPolicy
from .held import OFFERED, Held

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

_ACCEPTED = EnqueueResult.ACCEPTED


class Outlet:
    """Offers messages to one target, in order. This kind acks them as they are accepted."""

    def __init__(self, dispatcher: Dispatcher, target: Any) -> None:
        self.dispatcher = dispatcher
        self.target = target
        self.backlog: deque[Held] = deque()

    def push(self, held: Held) -> None:
        if self.backlog or not self._try(held):
            self.backlog.append(held)

    def offer_again(self) -> None:
        backlog = self.backlog
        while backlog and (backlog[0].stage is not OFFERED or self._try(backlog[0])):
            backlog.popleft()

    def _try(self, held: Held) -> bool:
        """False if the message has to wait here."""
        dispatcher = self.dispatcher
        if dispatcher.telemetry.tracer is not None:
            dispatcher.telemetry.open_span(held)
        result = self._offer(held)
        if result is _ACCEPTED:
            return True
        if isinstance(self.target, ActorRef):
            if not self.target.accepting:
                dispatcher.reroute(held)
                return True
            self.target.call_when_room(dispatcher.timer.wakeup.set)
        dispatcher.telemetry.refused(held, result)
        dispatcher.outlets.block(self)
        return False

    def _offer(self, held: Held) -> EnqueueResult:
        try:
            result = EnqueueResult(self.target.offer(held.message))
        except Exception as error:
            held.failed(error)
            return _ACCEPTED
        if result is _ACCEPTED:
            held.handled()
        return result


class ActorOutlet(Outlet):
    """Sends the parcel itself, so that the actor's loop settles it."""

    def push(self, held: Held) -> None:
        plain = not self.backlog and self.dispatcher.telemetry.tracer is None
        if not plain or self.target.deliver(held) is not _ACCEPTED:
            super().push(held)

    def _offer(self, held: Held) -> EnqueueResult:
        return self.target.deliver(held)  # type: ignore[no-any-return]


class _Traced(Parcel):
    __slots__ = ("context",)


class EnqueueOutlet(Outlet):
    """`AckPolicy.ON_ENQUEUE`: from the mailbox on, it is a local message."""

    def _offer(self, held: Held) -> EnqueueResult:
        parcel = _Traced(held.message)
        parcel.context = held.context
        result: EnqueueResult = self.target.deliver(parcel)
        if result is _ACCEPTED:
            held.handled()
        return result


class TellOutlet(Outlet):
    """For a target with only `tell`, which may wait: a task works the backlog off."""

    def push(self, held: Held) -> None:
        self.backlog.append(held)
        if len(self.backlog) == 1:
            self.dispatcher.nursery.start_soon(self._tell_each)

    async def _tell_each(self) -> None:
        while self.backlog:
            held = self.backlog[0]
            if held.start():
                self.dispatcher.telemetry.open_span(held)
                try:
                    await self._tell(held)
                except Exception as error:
                    held.failed(error)
                except BaseException:
                    held.unfinished()
                    raise
                else:
                    held.handled()
            self.backlog.popleft()

    async def _tell(self, held: Held) -> None:
        token = None if held.context is None else attach(held.context)
        try:
            await self.target.tell(held.message)
        finally:
            if token is not None:
                detach(token)


class Outlets:
    """The outlets of one receiver: one for each target that it knows of."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        #: By `id(target)`, since a target need not be hashable.
        self.known: dict[int, Outlet] = {}
        #: Those with a refused message. Nothing is fetched while there are any.
        self.blocked: dict[Outlet, None] = {}

    def get(self, target: Target) -> Outlet:
        if id(target) not in self.known:
            self.known[id(target)] = self.make(target, self._dispatcher.config.ack_policy)
            self._dispatcher.room_wakeup.set()
        return self.known[id(target)]

    def make(self, target: Target, ack_policy: AckPolicy) -> Outlet:
        kind: type[Outlet]
        if isinstance(target, ActorRef):
            kind = ActorOutlet if ack_policy is AckPolicy.AFTER_HANDLING else EnqueueOutlet
        else:
            require_target(target)
            kind = Outlet if hasattr(target, "offer") else TellOutlet
        return kind(self._dispatcher, target)

    def block(self, outlet: Outlet) -> None:
        if outlet not in self.blocked:
            self.blocked[outlet] = None
            self._dispatcher.timer.wake_within_poll_interval()

    def offer_again(self) -> None:
        for outlet in list(self.blocked):
            outlet.offer_again()
            if not outlet.backlog:
                del self.blocked[outlet]

    def slots(self) -> int:
        """How many messages the targets can work on at once. Also forgets those not in use."""
        slots = 0
        for key, outlet in list(self.known.items()):
            if isinstance(outlet.target, ActorRef) and outlet.target.accepting:
                slots += outlet.target.slots
                outlet.target.call_when_slots_grow(self._dispatcher.room_wakeup.set)
            elif outlet.backlog:
                slots += 1
            elif not self._dispatcher.held or len(self.known) > 10_000:
                del self.known[key]
        return max(slots, 1)

    def flush(self) -> None:
        for actor in self._actors():
            actor.flush()

    def nudge(self) -> None:
        for actor in self._actors():
            actor.nudge()

    def _actors(self) -> list[ActorRef[Any]]:
        return [each.target for each in self.known.values() if isinstance(each.target, ActorRef)]
