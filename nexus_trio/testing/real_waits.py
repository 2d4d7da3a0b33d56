"""Keeping virtual time still while a task waits for a real thread or socket."""

import time
from collections.abc import Iterator
from contextvars import ContextVar

import trio
from trio.lowlevel import Task

from .._bridge.clock import PATIENCE_SECONDS
from ..actors.hands import current_hand

_waited_for = ContextVar[Task]("client")


def wait_for_sockets_of_this_task() -> None:
    """The test's task and the lifespan's call this. A handler's sockets always hold the clock."""
    _waited_for.set(trio.lowlevel.current_task())


class RealWaits:
    """Holds the clock for each wait, but not for ever: the other end may wait for virtual time."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._limiter = trio.to_thread.current_default_thread_limiter()
        #: For each wait, the real time at which the clock may jump all the same.
        self._ends: dict[object, float] = {}

    def hold_the_clock(self) -> None:
        """Call it before each round of the loop."""
        run = trio.lowlevel.current_statistics()
        if run.tasks_runnable or run.run_sync_soon_queue_size:
            return
        waits: list[object] = list(self._limiter.statistics().borrowers)
        io = run.io_statistics  # Trio itself waits for one socket
        if getattr(io, "tasks_waiting_read", 2) > 1 or getattr(io, "tasks_waiting_write", 1):
            waits += _waits_for_sockets()
        now = time.monotonic()
        self._ends = {wait: self._ends.get(wait, now + PATIENCE_SECONDS) for wait in waits}
        if any(now < ends for ends in self._ends.values()):
            time.sleep(0.0002)
            self._token.run_sync_soon(lambda: None)  # a round with an event in it is not idle


def _waits_for_sockets() -> Iterator[object]:
    """A server in the test always has a task that waits to read, so not every reader counts."""
    for task in all_tasks():
        hand = task.context.get(current_hand)
        names = {"wait_writable"}
        if task.context.get(_waited_for) is task or (hand is not None and hand.items):
            names.add("wait_readable")
        frames = [frame for frame, _ in task.iter_await_frames()]
        if not any(frame.f_code.co_name == "accept" for frame in frames):
            yield from (frame for frame in frames if frame.f_code.co_name in names)


def all_tasks(top: Task | None = None) -> Iterator[Task]:
    if task := top or trio.lowlevel.current_root_task():
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from all_tasks(child)
