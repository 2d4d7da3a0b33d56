"""One message, from its fetch to its settlement."""

import math
from collections.abc import Hashable
from typing import Any

import msgspec
import trio
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext

from ...actors.hands import current_hand
from ...actors.inbox import Source, Tracked
from ..envelope import Delivery, Envelope
from ..failed import Failure
from .rules.retries import pause_before
from .rules.stages import DONE, WAITING
from .rules.window import Pool
from .targets import Destination, Labels

_NOT_YET: Any = object()


class Job(Tracked, msgspec.Struct, eq=False, gc=False):
    """A record. Only the scheduler changes its stage.

    The garbage collector does not see it, which saves a tenth of a message's cost. So a job that
    is done must be left in no container, or it would never be freed.
    """

    source: Source[Any]
    #: Of the receiver that fetched it.
    intake_number: int
    delivery: Delivery
    message: Any = _NOT_YET
    destination: Destination = _NOT_YET
    pool: Pool = _NOT_YET
    stage: int = DONE  # until it is admitted
    #: What it waits for: each lane in which it is not first, its retry, its turn as a suspect.
    blockers: int = 0
    #: Of the lanes that it is in: that of the broker's key, that of the route's, or both.
    keys: tuple[Hashable, ...] = ()
    route_key: Hashable = None
    max_batch: int | None = None
    context: Context | None = None
    span: Span | None = None
    unsampled_ids: SpanContext | None = None
    history: "History | None" = None
    #: Its sender waits for a reply, which is stored before the message is settled.
    is_ask: bool = False
    reply: bytes | None = None

    kept = True
    failures_limited = True

    @property
    def is_decoded(self) -> bool:
        return self.message is not _NOT_YET

    @property
    def has_waited(self) -> bool:
        """For a retry, in this worker's memory."""
        return self.history is not None and self.history.due > -math.inf

    @property
    def is_routed(self) -> bool:
        return self.destination is not _NOT_YET

    @property
    def labels(self) -> Labels:
        return self.destination.labels if self.is_routed else (None, None)

    @property
    def envelope(self) -> Envelope:
        return Envelope(self.message, self.delivery)

    @property
    def must_return(self) -> bool:
        """Whether it may not start again here."""
        return self.delivery.recalled or (self.history is not None and self.history.given_up)

    def can_follow(self, head: "Job") -> bool:
        """Whether it may share a batch with `head`, which is first on the same keys."""
        history = self.history
        return (
            self.stage == WAITING
            and self.pool is head.pool
            and self.keys == head.keys
            and self.blockers == len(self.keys)
            and self.intake_number == head.intake_number
            and self.destination.adapter is head.destination.adapter
            and self.max_batch == head.max_batch
            and not self.must_return
            and not (history is not None and history.crashes and not history.counted_ahead)
        )

    def update_delivery(self, now: float) -> None:
        """Write down its crashes, and what is left of its wait, for whoever reads it next."""
        if self.history is not None:
            self.delivery.delay = max(self.history.due - now, 0)
            self.delivery.crashes = self.history.crashes

    def ensure_history(self) -> "History":
        self.history = self.history or History()
        return self.history


class History:
    """What has gone wrong with a message. Most messages never get one."""

    def __init__(self) -> None:
        #: When its next attempt is due, on Trio's clock.
        self.due = -math.inf
        #: Its lease may be lost, or an earlier message of its key has gone back to the broker.
        self.given_up = False
        #: A call has failed with it in hand, even if that used no attempt.
        self.has_failed = False
        #: How often it has come straight back.
        self.repeats = 0
        #: How many crashes it has been in since an attempt last came to an end.
        self.crashes = 0
        #: It is about to run as a suspect, so the broker's count of its crashes is one higher.
        self.counted_ahead = False
        #: Its handler is stuck, so the broker's count of its attempts is one higher.
        self.stuck = False
        #: The inbox of the actor that stopped without taking it.
        self.turned_away_by: object = None
        self.failure: Failure | None = None
        #: What it is being parked for.
        self.error: BaseException | None = None

    def next_pause(self) -> float:
        self.repeats += 1
        return pause_before(self.repeats - 1)


def jobs_in_hand(task: trio.lowlevel.Task | None = None) -> list[Job]:
    """What the loop of `task`, or of the calling task, has in hand. Any thread may ask."""
    hand = current_hand.get() if task is None else task.context.get(current_hand)
    return [] if hand is None else [item for item in list(hand.items) if isinstance(item, Job)]
