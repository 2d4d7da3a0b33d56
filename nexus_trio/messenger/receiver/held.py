"""One message, from its fetch to its settlement."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Final

from ...actors.parcel import Parcel
from ...actors.ref import ActorRef
from ..envelope import Delivery, Envelope
from ..retry import RetryAfter, root_cause

if TYPE_CHECKING:
    from opentelemetry.trace import Span, SpanContext

    from ..failed import Failure
    from .dispatcher import Dispatcher
    from .outlets import Outlet

# The stages. Plain strings, since looking up an enum's member costs more than most steps here.
WAITING: Final = "waiting"  # for its key, for a retry, or for a higher receiver
READY: Final = "ready"  # in the group's line
OFFERED: Final = "offered"  # in a mailbox, or about to be
RUNNING: Final = "running"
SETTLING: Final = "settling"  # its ack, parking or hand-back is on the way to the broker


class Held(Parcel):
    """The parcel in which a broker's message goes to an actor."""

    __slots__ = (
        "batch_limit", "blockers", "charged", "context", "delivery", "dispatcher", "failure",
        "in_lanes", "outlet", "route_key", "span", "stage", "stranded_at", "unsampled_ids",
    )  # fmt: skip

    kept = True
    retried = True

    outlet: Outlet
    failure: Failure
    unsampled_ids: SpanContext

    def __init__(self, dispatcher: Dispatcher, delivery: Delivery) -> None:
        self.dispatcher = dispatcher
        self.delivery = delivery
        self.stage: str = READY
        #: What it waits for: each lane in which it is not first, and the timer of a retry.
        self.blockers = 0
        self.in_lanes = False
        #: It is a suspect, and the broker has counted its next attempt.
        self.charged = False
        # One that has failed before runs alone, so that it cannot drag others down again.
        self.batch_limit = 1 if delivery.attempts or delivery.suspect else None
        self.route_key: Hashable = None
        self.span: Span | None = None
        self.context = None
        self.stranded_at: ActorRef[Any] | None = None

    @property
    def envelope(self) -> Envelope:
        return Envelope(self.message, self.delivery)

    def unblock(self) -> None:
        self.blockers -= 1
        if not self.blockers and self.stage is WAITING:
            self.stage = READY
            self.dispatcher.aside -= 1
            self.dispatcher.group.line.append(self)
            if self.dispatcher.priority is not None:
                self.dispatcher.priority.lined_up(self)

    def start(self) -> bool:
        if self.stage is not OFFERED:
            return self.stage is RUNNING  # it was forwarded; or else it has been handed back
        if self.delivery.recalled:  # the one before it in its key may have gone back already
            self.dispatcher.hand_back(self)
            self.dispatcher.group.advance()
            return False
        if (priority := self.dispatcher.priority) is not None:
            # A suspect on trial cannot give way: nothing else may run until it has.
            if not self.charged and priority.defers(self):
                self.dispatcher.group.advance()  # its share of the limit is free again
                return False
            priority.left_line(self)
        self.stage = RUNNING
        return True

    def handled(self) -> None:
        self.dispatcher.ack(self)

    def failed(self, error: BaseException) -> None:
        self.dispatcher.fail(self, error)

    def failed_in_batch(self, error: BaseException, size: int) -> None:
        cause = root_cause(error)
        if isinstance(cause, RetryAfter):
            self.failed(error)
            return
        # Halve the batch until the bad message is alone, and only then use an attempt. If each
        # step costs a timeout, a recycle could come first every time, so go straight to the end.
        self.batch_limit = 1 if isinstance(cause, TimeoutError) else (size + 1) // 2
        self.dispatcher.try_again(self, 0, "retried")

    def followers(self, room: int) -> list[Held]:
        return self.dispatcher.order.followers(self, room)

    def unfinished(self) -> None:
        self.dispatcher.try_again(self, 0, "released")

    def stranded(self, at: ActorRef[Any]) -> None:
        if self.stage is SETTLING:
            return
        if self.stranded_at is at:
            self.dispatcher.give_up(self, at)
        else:  # the second try may be routed or forwarded elsewhere
            self.stranded_at = at
            self.dispatcher.try_again(self, 0, "released")

    def forwarded(self, to: ActorRef[Any]) -> bool:
        if self.blockers:  # only sharing a batch kept it behind the one before it
            self.dispatcher.try_again(self, 0, "released")
            return False
        self.dispatcher.outlets.get(to)  # its slots count toward the window
        return True
