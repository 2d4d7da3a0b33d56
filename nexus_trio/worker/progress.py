"""What a worker is doing right now. Another thread may look while the loop is blocked."""

import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import trio

from .._util.errors import printable
from ..actors.system import ActorSystem
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.receiver.held import RUNNING, Held
from ..messenger.transport import Transport
from .health import Health, HealthState
from .stacks import task_stack, thread_stack
from .timeouts import Slot


class Progress:
    def __init__(
        self,
        system: ActorSystem,
        group: ReceiverGroup,
        consumed: Mapping[str, Transport],
        longest_timeout: float,
    ) -> None:
        self._system = system
        self._group = group
        self._names = {id(transport): name for name, transport in consumed.items()}
        self._now = trio.lowlevel.current_clock().current_time
        #: The longest that anything may rightly take over one message.
        self.longest_timeout = longest_timeout
        self.slots: list[Slot] = []

    def health(self) -> Health:
        group, reason = self._group, self._system.shutdown_reason
        troubles = {
            self._names[id(member.receiver)]: trouble
            for member in group.members
            if (trouble := member.contact.trouble())
        }
        if stall := self._stall():
            return Health(HealthState.STALLED, stall, troubles)
        if reason is not None:
            return Health(HealthState.STOPPING, reason, troubles)
        if troubles:
            reason = "; ".join(f"{name}: {trouble}" for name, trouble in troubles.items())
            return Health(HealthState.BROKER_AWAY, reason, troubles)
        working = any(member.held for member in group.members)
        return Health(HealthState.WORKING if working else HealthState.IDLE)

    def _stall(self) -> str | None:
        for slot in self.slots:
            if slot.is_stuck:
                return f"{slot.task.name} is past its timeout, and does not end"
        if (suspect := self._group.on_trial) is not None and not suspect.charged:
            return None  # it waits for the broker to count its attempt
        # Handlers have their timeouts. This is for actors, and for whatever else could hang.
        seconds = self._now() - self._group.progressed_at
        # A slot may also wait with messages in hand: for its turn, or for its batch to fill.
        accounted_for = any(
            s.deadline < math.inf or s.waits_its_turn or s.in_hand() for s in self.slots
        )
        if self._group.out and not accounted_for and seconds > self.longest_timeout:
            return f"no message has finished for {seconds:.0f} s"
        return None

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
        stuck = sum(len(slot.in_hand()) for slot in self.slots if slot.is_stuck)
        return 0 < stuck >= self._group.statistics().in_flight

    def describe_calls(self, loop_thread: int | None) -> str:
        """The messages in hand, and the stack of whatever has them."""
        running = [slot for slot in self.slots if slot.deadline < math.inf]
        blocking = [slot for slot in running if getattr(slot.task.coro, "cr_running", False)]
        overdue = [slot for slot in running if slot.deadline <= self._now()]
        parts = []
        for slot in (blocking or overdue or running)[:5]:
            if slot in blocking or slot.in_thread:
                stack = thread_stack(slot.thread if slot.in_thread else loop_thread)
            else:
                stack = task_stack(slot.task)
            parts.append(f"{slot.task.name} has {_list(slot.in_hand())} in hand, at:\n{stack}")
        if not parts:
            held = [h for m in self._group.members for h in list(m.held) if h.stage is RUNNING]
            parts += [f"In hand: {_list(held)}\n"] if held else []
        return "".join(parts)


def _list(messages: list[Held]) -> str:
    short = reprlib.Repr()
    short.maxother = 200
    shown = ", ".join(f"{h.delivery.id} {short.repr(h.message)}" for h in messages[:3])
    return printable(shown) + (f" and {len(messages) - 3} more" if len(messages) > 3 else "")
