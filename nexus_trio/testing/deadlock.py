"""Failing at once when every task waits for another."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ..actors.errors import DeadlockError
from ..worker.stacks import task_tree
from .recorder import Recorder

_TRIOS_LONGEST_WAIT = 24 * 60 * 60


class _Detector(trio.abc.Instrument):
    def __init__(self, recorder: Recorder, scope: trio.CancelScope) -> None:
        self.report: str | None = None
        self._recorder = recorder
        self._scope = scope
        self._task = trio.lowlevel.current_task()
        self._rounds = 0

    def before_io_wait(self, timeout: float) -> None:
        # Under an autojumping MockClock the loop never waits, but goes round and round.
        self._rounds += 1
        suspicious = timeout >= _TRIOS_LONGEST_WAIT or self._rounds % 64 == 0
        if suspicious and self.report is None and _nothing_can_happen():
            trees = [str(each.tree()) for each in self._recorder.systems if not each.has_stopped]
            lines = ["every task is waiting, and no timer is set", *trees, "Tasks:"]
            self.report = "\n".join([*lines, *task_tree(_outermost(self._task), "    ")])
            trio.lowlevel.current_trio_token().run_sync_soon(self._scope.cancel)


def _nothing_can_happen() -> bool:
    run = trio.lowlevel.current_statistics()
    if run.tasks_runnable or run.run_sync_soon_queue_size:
        return False
    root = trio.lowlevel.current_root_task()
    return run.seconds_to_next_deadline == math.inf and not (root and _waits_for_the_world(root))


def _waits_for_the_world(task: trio.lowlevel.Task) -> bool:
    """Whether a thread, a socket or Trio's own idleness could still wake this task or one below."""
    outside = {"to_thread_run_sync", "run_sync", "wait_readable", "wait_writable"}
    outside |= {"wait_all_tasks_blocked", "wait_overlapped", "wait_kevent"}
    if "TrioToken" not in task.name and any(
        frame.f_code.co_name in outside and frame.f_globals["__name__"].startswith("trio.")
        for frame, _ in task.iter_await_frames()
    ):
        return True
    return any(_waits_for_the_world(c) for each in task.child_nurseries for c in each.child_tasks)


def _outermost(task: trio.lowlevel.Task) -> trio.lowlevel.Task:
    """The task whose only parent is Trio's own."""
    while (nursery := task.parent_nursery) and nursery.parent_task.parent_nursery:
        task = nursery.parent_task
    return task


@contextmanager
def failing_on_deadlock(recorder: Recorder) -> Iterator[None]:
    with trio.CancelScope() as scope:
        detector = _Detector(recorder, scope)
        trio.lowlevel.add_instrument(detector)
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(detector)
    if detector.report is not None:
        raise DeadlockError(detector.report)
