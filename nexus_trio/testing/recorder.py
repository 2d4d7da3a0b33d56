"""Writing a timeline as actors work."""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from .._util.errors import describe
from ..actors.events import ActorFailed, ActorRestarted, ActorStarted, ActorStopped
from ..actors.hands import Hand, LetGo, Took
from ..actors.reporting import current_observer
from ..actors.supervisor import ActorCancelled
from ..actors.system import ActorSystem, DeadlineSet, SystemOpened
from ..lifecycle.watchdog import LifecycleWatchdog
from ..messenger.events import MessageParked, MessageRejected, MessageRetried
from .moments import Moment, Work
from .timeline import Timeline

_short = reprlib.Repr()
_short.maxother = _short.maxstring = 80
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _label(message: object) -> str:
    """Without memory addresses, which differ from one replay to the next."""
    return _ADDRESS.sub("", _short.repr(message))


class Recorder(trio.abc.Instrument):
    """An observer of actors, and an instrument that reads the mailboxes before time moves on."""

    def __init__(self, outer: "Recorder | None") -> None:
        self._outer = outer
        self.timeline = Timeline()
        self.systems: list[ActorSystem] = []
        self._clock = trio.lowlevel.current_clock().current_time
        self._began = self._seen = self._clock()
        self._open: dict[Hand, tuple[float, int, str]] = {}
        self._deadlines: dict[ActorSystem, float] = {}
        self.ended = False

    def note(self, actor: str, kind: str, text: str = "", depth: int | None = None) -> None:
        self.timeline.moments.append(Moment(self._clock() - self._began, actor, kind, text, depth))

    # As an observer

    def __call__(self, event: object) -> None:
        match event:
            case Took(hand):
                self._took(hand)
            case LetGo(hand, outcome, error):
                self._let_go(hand, outcome, error)
            case SystemOpened(system):
                if not self.ended:  # only now, since an instrument slows every round of the loop
                    trio.lowlevel.add_instrument(self)
                self.systems.append(system)
            case DeadlineSet(system):
                self._deadline_set(system)
            case ActorCancelled(path):
                self._notice_deadlines()
                self.note(path, "cancelled")
            case ActorStarted(path):
                self.note(path, "started")
            case ActorFailed(path, error):
                self.note(path, "crashed", describe(error, 80))
            case ActorRestarted(path, restarts):
                self.note(path, "restarted", f"(time {restarts})")
            case ActorStopped(path):
                self.note(path, "stopped")
                self._set_depth(path, self._clock(), 0)
            case MessageRetried(message, _, _, delay):
                self.note("", "retried", f"{_label(message)} in {delay:.3f} s")
            case MessageParked(message) | MessageRejected(message):
                self.note("", "parked", _label(message))

    def _took(self, hand: Hand) -> None:
        inbox = hand.actor.inbox
        if isinstance(inbox.read_by, LifecycleWatchdog):
            return  # its reports would be half of the picture
        label = _label(hand.messages[0] if hand.size == 1 else hand.messages)
        taken = {row for other, (_, row, _) in self._open.items() if other.actor is hand.actor}
        row = next(row for row in itertools.count() if row not in taken)
        self._open[hand] = (self._clock() - self._began, row, label)
        self.note(inbox.path, "took", label, inbox.depth)

    def _let_go(self, hand: Hand, outcome: str, error: BaseException | None) -> None:
        if hand in self._open:
            start, row, label = self._open.pop(hand)
            path, now = hand.actor.inbox.path, self._clock() - self._began
            self.timeline.work.append(Work(path, row, start, now, outcome, label))
            self.note(path, outcome, label if error is None else f"{label}: {describe(error, 80)}")

    def _deadline_set(self, system: ActorSystem) -> None:
        left = system.deadline - self._clock()
        limit = f"deadline in {left:g} s" if left < math.inf else "no deadline"
        self._deadlines[system] = system.deadline
        self.note("", "shutdown", f"({system.shutdown_reason}), {limit}")

    # As an instrument

    def after_io_wait(self, timeout: float) -> None:
        if (now := self._clock()) != self._seen:
            self.systems = [system for system in self.systems if not system.has_stopped]
            for system in self.systems:
                if system.reporter.observer is self:
                    for path, depth in system.mailbox_depths():
                        self._set_depth(path, self._seen, depth)
            self._seen = now
            self._notice_deadlines()

    def _set_depth(self, path: str, at: float, depth: int) -> None:
        steps = self.timeline.depths.setdefault(path, [])
        if depth != (steps[-1][1] if steps else 0):
            steps.append((at - self._began, depth))

    def _notice_deadlines(self) -> None:
        for system, deadline in list(self._deadlines.items()):
            if deadline <= self._clock():
                del self._deadlines[system]
                if not system.has_stopped:
                    self.note("", "deadline")

    def pass_outward(self) -> None:
        """Only the innermost recorder observes. The one around it gets its timeline at the end."""
        if self._outer is not None:
            self._outer.timeline.include(self.timeline, self._began - self._outer._began)


def _current() -> Recorder | None:
    observer = current_observer.get()
    return observer if isinstance(observer, Recorder) else None


@contextmanager
def recording() -> Iterator[Recorder]:
    outer = _current()
    current_observer.set(recorder := Recorder(outer))
    try:
        yield recorder
    finally:
        recorder.ended = True
        with suppress(KeyError):  # it saw no system
            trio.lowlevel.remove_instrument(recorder)
        current_observer.set(outer)
        recorder.pass_outward()


@contextmanager
def record_timeline() -> Iterator[Timeline]:
    """Record the actor systems that are opened within the block. Use it inside Trio."""
    with recording() as recorder:
        yield recorder.timeline


def note_fault(text: str) -> None:
    if recorder := _current():
        recorder.note("", "fault", text)
