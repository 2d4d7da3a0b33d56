"""Finding the message that kills the process, among all that a dead worker held.

A suspect's next crash is counted in the broker before it starts, since afterwards there may be no
process to count it. The more crashes it has been in, the less company it gets. Only a crash that
it had all to itself can park it.
"""

import enum
import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

FEW = 16
#: One with no known cause, and then one for each of the verdicts that must come before `PARK`.
FEWEST_CRASHES = 4
FIRST_DRAIN_SECONDS = 2
_RESTS_FOR_EACH_DRAIN = 9


class Verdict(enum.Enum):
    RUN = enum.auto()  #: Like any other message.
    FEW_AT_A_TIME = enum.auto()  #: Beside other messages, but beside few other suspects.
    ONE_AT_A_TIME = enum.auto()  #: Beside other messages, but beside no other suspect.
    ALONE = enum.auto()  #: With the worker to itself.
    PARK = enum.auto()


def judge(crashes: int, attempts: int, max_retries: int, *, crashes_stored: bool) -> Verdict:
    """If the broker cannot store a count of crashes, each but the first uses an attempt."""
    left, first = max_retries + 1 - attempts, not attempts
    if crashes_stored and left > 0:
        left, first = max(left + 1, FEWEST_CRASHES) - crashes, crashes == 1
    if left <= 2:
        return (Verdict.PARK, Verdict.ALONE, Verdict.ONE_AT_A_TIME)[max(left, 0)]
    return Verdict.RUN if first else Verdict.FEW_AT_A_TIME


class Isolation(Generic[T]):
    """The suspects that wait for a turn, and those that have one.

    One that must run alone needs the running calls to end first. Nothing new starts meanwhile,
    but only for a while: if a long call outlasts that, the worker goes on for nine times as long,
    and then waits twice as long as before.
    """

    def __init__(self) -> None:
        self._waiting: dict[Verdict, OrderedDict[T, None]] = {
            verdict: OrderedDict()
            for verdict in (Verdict.ALONE, Verdict.ONE_AT_A_TIME, Verdict.FEW_AT_A_TIME)
        }
        self._turns: dict[T, Verdict] = {}
        self._drain_seconds: float = FIRST_DRAIN_SECONDS
        self._draining = False
        self.alone: T | None = None
        #: When `next_turns` may answer differently though nothing else has changed.
        self.changes_at = math.inf
        #: Whether any suspect waits or has a turn.
        self.active = False

    def has_turn(self, item: T) -> bool:
        return item in self._turns

    def concerns(self, item: T) -> bool:
        """Whether it has a turn, or waits for one."""
        return item in self._turns or any(item in queue for queue in self._waiting.values())

    @property
    def holds_others_back(self) -> bool:
        return self._draining or self.alone is not None

    def add(self, item: T, verdict: Verdict) -> None:
        self._waiting[verdict][item] = None
        self.active = True

    def end_turn(self, item: T) -> None:
        self.remove(item)
        self._turns.pop(item, None)
        if self.alone is item:
            self.alone = None
        self.active = bool(self._turns) or any(self._waiting.values())

    def remove(self, item: T) -> None:
        """It waits no longer. A turn that it has goes on until `end_turn`."""
        for queue in self._waiting.values():
            queue.pop(item, None)
        if not self._waiting[Verdict.ALONE]:
            self._stop_draining()

    def next_turns(self, now: float, *, others_running: bool) -> list[T]:
        """The suspects that may start now. Those that are nearest to a verdict go first."""
        if self.alone is not None:
            return []
        if self._waiting[Verdict.ALONE]:
            if not self._turns and not others_running:
                self._stop_draining()
                [self.alone] = turns = self._give_turns(Verdict.ALONE, 1)
                return turns
            if self._keep_draining(now):
                return []
        if self._waiting[Verdict.ONE_AT_A_TIME] or Verdict.ONE_AT_A_TIME in self._turns.values():
            return self._give_turns(Verdict.ONE_AT_A_TIME, 1)
        return self._give_turns(Verdict.FEW_AT_A_TIME, FEW)

    def _give_turns(self, verdict: Verdict, most: int) -> list[T]:
        queue = self._waiting[verdict]
        turns = [
            queue.popitem(last=False)[0] for _ in range(min(most - len(self._turns), len(queue)))
        ]
        self._turns.update(dict.fromkeys(turns, verdict))
        return turns

    def _keep_draining(self, now: float) -> bool:
        if self._draining and now >= self.changes_at:
            self._draining = False
            self.changes_at = now + _RESTS_FOR_EACH_DRAIN * self._drain_seconds
            self._drain_seconds *= 2
        elif now >= self.changes_at or self.changes_at == math.inf:
            self._draining, self.changes_at = True, now + self._drain_seconds
        return self._draining

    def _stop_draining(self) -> None:
        self._draining, self.changes_at = False, math.inf
        self._drain_seconds = FIRST_DRAIN_SECONDS
