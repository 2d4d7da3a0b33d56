"""Failing at once when every task waits for another."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import trio
from trio.lowlevel import Task

from .._bridge.clock import time_is_virtual
from .._bridge.lockstep import LoopThread
from ..actors.errors import DeadlockError
from ..actors.reporting import measures_every
from ..worker.stacks import task_tree
from .real_waits import RealWaits, all_tasks, wait_for_sockets_of_this_task
from .recorder import Recorder

_ROUNDS_BETWEEN_LOOKS = 64
#: Trio's functions in which a task waits for something that is not a task or a timer.
_OUTSIDE = {"to_thread_run_sync", "wait_readable", "wait_writable", "wait_overlapped"}
_OUTSIDE |= {"wait_kevent", "wait_all_tasks_blocked", "SignalReceiver.__anext__"}


class _Block:
    """A `with failing_on_deadlock(...)` that is open."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.scope = trio.CancelScope()
        self.report: str | None = None


class _Detector(trio.abc.Instrument):
    """One for each run of Trio. A deadlock fails the innermost block."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self._task = trio.lowlevel.current_task()
        self._token = trio.lowlevel.current_trio_token()
        self._old_threads = set(threading.enumerate())
        self._real_waits = RealWaits() if time_is_virtual() else None
        self._rounds = 0
        #: The tasks whose timers only take readings, and when each will have taken one more.
        self._measuring: set[Task] = set()
        self._measured_by = math.inf

    def before_io_wait(self, timeout: float) -> None:
        if timeout == 0 and self._real_waits is not None:
            self._real_waits.hold_the_clock()
        # Under an autojumping MockClock the loop never waits, but goes round and round.
        self._rounds += 1
        if (timeout > 0 or self._rounds >= _ROUNDS_BETWEEN_LOOKS) and _all_tasks_wait():
            self._rounds = 0
            if self.blocks[-1].report is None and self._nothing_can_happen():
                self._fail(self.blocks[-1])

    def _nothing_can_happen(self) -> bool:
        tasks = list(all_tasks())
        measuring = {task for task in tasks if task.context.get(measures_every)}
        if not measuring:
            if trio.lowlevel.current_statistics().seconds_to_next_deadline < math.inf:
                return False
        elif any(_has_timer(task) for task in tasks if task not in measuring):
            self._measuring = set()
            return False
        if any(map(_waits_for_the_world, tasks)) or self._has_own_threads():
            self._measuring = set()
            return False
        if measuring and measuring != self._measuring:  # one more reading may yet breach a limit
            longest = max(task.context[measures_every] for task in measuring)
            self._measuring, self._measured_by = measuring, trio.current_time() + longest
        return not measuring or trio.current_time() > self._measured_by

    def _has_own_threads(self) -> bool:
        """A thread that the test started may call into Trio at any time."""
        new = set(threading.enumerate()) - self._old_threads
        new -= {each for each in new if isinstance(each, LoopThread) and each.waits_for_trio}
        return any(not thread.name.startswith(("Trio thread", "lifespan_")) for thread in new)

    def _fail(self, block: _Block) -> None:
        systems = dict.fromkeys(system for each in self.blocks for system in each.recorder.systems)
        trees = [str(system.tree()) for system in systems if not system.has_stopped]
        tasks = task_tree(_outermost(self._task), "    ")
        block.report = "\n".join(
            ["every task is waiting, and no timer is set", *trees, "Tasks:", *tasks]
        )
        self._token.run_sync_soon(block.scope.cancel)


def _all_tasks_wait() -> bool:
    run = trio.lowlevel.current_statistics()
    return not run.tasks_runnable and not run.run_sync_soon_queue_size


def _has_timer(task: Any) -> bool:
    """Trio has a public way to ask this only for the current task."""
    return math.isfinite(task._cancel_status.effective_deadline())


def _waits_for_the_world(task: Task) -> bool:
    """Whether a thread, a socket, a signal or Trio's own idleness could still wake this task."""
    return "TrioToken" not in task.name and any(
        (frame.f_code.co_name in _OUTSIDE or frame.f_code.co_qualname in _OUTSIDE)
        and frame.f_globals["__name__"].startswith("trio.")
        for frame, _ in task.iter_await_frames()
    )


def _outermost(task: Task) -> Task:
    """The task whose only parent is Trio's own."""
    while (nursery := task.parent_nursery) and nursery.parent_task.parent_nursery:
        task = nursery.parent_task
    return task


_detector = trio.lowlevel.RunVar[_Detector | None]("detector", default=None)


@contextmanager
def failing_on_deadlock(recorder: Recorder) -> Iterator[None]:
    _detector.set(detector := _detector.get() or _Detector())
    detector.blocks.append(block := _Block(recorder))
    trio.lowlevel.add_instrument(detector)
    wait_for_sockets_of_this_task()
    try:
        with block.scope:
            yield
    finally:
        detector.blocks.remove(block)
        if not detector.blocks:
            trio.lowlevel.remove_instrument(detector)
            _detector.set(None)
    if block.report is not None:
        raise DeadlockError(block.report)
