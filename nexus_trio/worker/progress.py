"""What a worker is doing right now. Another thread may look while the loop is blocked."""

import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import attrs
import trio

from .._bridge.hosted import HostedLoop
from .._util.errors import printable
from .._util.logs import duration
from ..actors.system import ActorSystem
from ..messenger.envelope import Envelope
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.transport import Transport
from ..messenger.type_names import type_name
from .health import Health, HealthState
from .stacks import task_stack, thread_stack
from .timeouts import Slot

#: A loop that has not come round for this long is blocked, and after so long that is a stall.
BLOCKED_SECONDS = 2
STALLED_SECONDS = 10


@attrs.frozen
class RunningCall:
    """A call of a handler. The message is the first of the `messages` that it has in hand."""

    handler: str
    type: str
    message_id: str
    attempt: int
    seconds: float
    messages: int

    def __str__(self) -> str:
        more = f" and {self.messages - 1} more" if self.messages > 1 else ""
        return printable(
            f"{self.handler}: {self.type} {self.message_id}{more}, attempt {self.attempt}, "
            f"for {duration(self.seconds)}"
        )


class Progress:
    def __init__(
        self,
        system: ActorSystem,
        group: ReceiverGroup,
        consumed: Mapping[str, Transport],
        longest_timeout: float,
        host: HostedLoop | None,
    ) -> None:
        self._host = host
        self._system = system
        self._group = group
        self._names = {id(transport): name for name, transport in consumed.items()}
        self._now = trio.lowlevel.current_clock().current_time
        #: The longest that anything may rightly take over one message.
        self.longest_timeout = longest_timeout
        self.slots: list[Slot] = []
        #: The outboxes' forwarders write what is wrong with their targets here.
        self.forwarding_troubles: dict[str, str] = {}
        #: Whether it is stopping because its queues are empty.
        self.ran_empty = False

    def health(self) -> Health:
        receivers = {self._names[id(each.receiver)]: each for each in self._group.status()}
        troubles = {name: each.trouble for name, each in receivers.items() if each.trouble}
        troubles |= self.forwarding_troubles
        blocked = {name: each.blocked for name, each in receivers.items() if each.blocked}
        if stall := self._stall():
            return Health(HealthState.STALLED, stall, troubles)
        if (reason := self._system.shutdown_reason) is not None:
            return Health(HealthState.STOPPING, reason, troubles)
        paused = {name: str(each.paused) for name, each in receivers.items() if each.paused}
        if reasons := troubles or blocked or paused:
            reason = "; ".join(f"{name}: {text}" for name, text in reasons.items())
            state = HealthState.BLOCKED if blocked else HealthState.PAUSED
            return Health(HealthState.BROKER_AWAY if troubles else state, reason, troubles)
        working = any(each.in_flight for each in receivers.values())
        return Health(HealthState.WORKING if working else HealthState.IDLE)

    @property
    def asyncio_blocked_seconds(self) -> float:
        """For how long the handlers' asyncio loop has not come round."""
        return 0 if self._host is None else self._host.loop.blocked_seconds

    @property
    def loop_is_blocked(self) -> bool:
        return self.asyncio_blocked_seconds > BLOCKED_SECONDS

    def _stall(self) -> str | None:
        if (blocked := self.asyncio_blocked_seconds) > STALLED_SECONDS:
            by = "".join(f" by {slot.task.name}" for slot in self.slots if slot.has_the_loop)
            return f"the asyncio loop is blocked{by} for {blocked:.0f} s"
        for slot in self.slots:
            if slot.is_stuck:
                return f"{slot.task.name} is past its timeout, and does not end"
        # Handlers have their timeouts. This is for actors, and for whatever else could hang.
        seconds = self._group.seconds_without_progress()
        # A slot may also wait with messages in hand: for its turn, or for its batch to fill.
        if seconds > self.longest_timeout and not any(
            s.deadline < math.inf or s.waits_its_turn or self._in_hand(s) for s in self.slots
        ):
            return f"no message has finished for {seconds:.0f} s"
        return None

    def _in_hand(self, slot: Slot) -> list[Envelope]:
        return slot.envelopes or self._group.in_hand(slot.task)

    def on_stopping(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, call `callback` at the very moment that the worker begins to stop."""
        return self._system.on_shutdown(callback)

    def seconds_to_stop(self) -> float:
        """Until the handlers that still run are cancelled. Infinite before it begins to stop."""
        return self._system.deadline - self._now()

    def overdue_seconds(self) -> float:
        """By how much the latest call is past its timeout. Negative if none is."""
        return self._now() - min((slot.deadline for slot in self.slots), default=math.inf)

    def only_stuck_calls_left(self) -> bool:
        stuck = sum(len(self._in_hand(slot)) for slot in self.slots if slot.is_stuck)
        return 0 < stuck >= self._group.statistics().in_flight

    def call_deadlines(self) -> list[float]:
        """They change whenever a call begins or ends."""
        return [slot.deadline for slot in self.slots]

    def running_calls(self) -> list[RunningCall]:
        """The longest first."""
        calls = [
            RunningCall(
                slot.handler, type_name(type(held[0].message)), held[0].message_id[:200],
                held[0].delivery.attempts + 1, self._now() - began, len(held),
            )
            for slot in self.slots
            if (began := slot.began) < math.inf and (held := self._in_hand(slot))
        ]  # fmt: skip
        return sorted(calls, key=lambda call: -call.seconds)

    def describe_actors(self) -> str:
        """The messages that actors have in hand."""
        running = self._group.running()
        return f"In hand: {_list(running)}\n" if running else ""

    def describe_calls(self, loop_thread: int | None) -> str:
        """The messages that handlers have in hand, and the stack of each call."""
        running = [slot for slot in self.slots if slot.deadline < math.inf]
        blocking = [slot for slot in running if slot.has_the_loop]
        overdue = [slot for slot in running if slot.deadline <= self._now()]
        loop_thread = loop_thread if self._host is None else self._host.thread.ident
        parts = []
        for slot in (blocking or overdue or running)[:5]:
            if slot in blocking or slot.in_thread:
                stack = thread_stack(slot.thread if slot.in_thread else loop_thread)
            else:
                stack = task_stack(slot.task)
            parts.append(f"{slot.task.name} has {_list(self._in_hand(slot))} in hand, at:\n{stack}")
        return "".join(parts)


def _list(messages: list[Envelope]) -> str:
    short = reprlib.Repr()
    short.maxother = 200
    shown = ", ".join(f"{each.id} {short.repr(each.message)}" for each in messages[:3])
    return printable(shown) + (f" and {len(messages) - 3} more" if len(messages) > 3 else "")
