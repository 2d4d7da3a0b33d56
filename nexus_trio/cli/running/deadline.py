"""The hard deadline: a thread that ends the process when the Trio loop cannot.

Nothing is lost by that. What was in flight comes back as after any crash.
"""

import faulthandler
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NoReturn

import trio

from ..._util.logs import Logger, duration
from ...lifecycle.memory import resident_memory
from ...lifecycle.thresholds import LifecycleThresholds
from ...worker.progress import BLOCKED_SECONDS, Progress, RunningCall
from ...worker.stacks import busy_tasks, busy_threads, thread_stack
from ...worker.timeouts import STUCK_SECONDS
from ..exits import ExitCode

logger = Logger("nexus_trio.cli")

#: After the shutdown timeout, the time to flush acks, leave the lifespan and close connections.
CLEAN_UP_SECONDS = 5
#: How often the loop says that it is running. It counts as blocked once it has missed a few.
BEAT_SECONDS = 0.5
_TICK_SECONDS = 0.25
# The timer that needs no GIL cannot tell a held GIL from SIGSTOP, so it is never set shorter.
_SHORTEST_GIL_SECONDS = 60


class HardDeadline:
    """Its own thread decides. Other threads, and signal handlers, only set its attributes."""

    def __init__(self, limits: LifecycleThresholds, stop_timeout: float) -> None:
        self._limits = limits
        self._stop_timeout = stop_timeout
        self._progress: Progress | None = None
        self._began = self._beat = time.monotonic()
        #: The times at which the process ends whatever it is doing, each with its cause.
        self._fixed_ends: list[tuple[float, str]] = []
        #: Since when the worker should have been stopping, and why.
        self._breach: tuple[float, str] | None = None
        self._calls: list[float] = []
        self._ended = threading.Event()
        self.main_task: trio.lowlevel.Task | None = None
        #: These are called in another thread, and get little time.
        self.before_forced_exit: list[Callable[[], object]] = []

    def watch(self, progress: Progress) -> None:
        self._began = self._beat = time.monotonic()
        self._progress = progress

    def stop_watching(self) -> None:
        self._progress = None

    def beat(self) -> None:
        self._beat = time.monotonic()

    def end_in(self, seconds: float, cause: str) -> None:
        self._fixed_ends.append((time.monotonic() + seconds, f"{duration(seconds)} after {cause}"))

    def limit_reached(self, reason: str) -> None:
        self._breach = self._breach or (time.monotonic(), reason)

    @property
    def blocked_seconds(self) -> float:
        return 0 if self._progress is None else time.monotonic() - self._beat

    def running_calls(self) -> tuple[RunningCall, ...]:
        return tuple(progress.running_calls()) if (progress := self._progress) else ()

    def longest_wait(self) -> float:
        """The longest that this thread would wait from now, whatever the loop began to do."""
        now, progress = time.monotonic(), self._progress
        ends = [at for at, _ in self._fixed_ends]
        if progress is not None:
            call = min(progress.longest_timeout, max(-progress.overdue_seconds(), 0))
            ends.append(now + call + STUCK_SECONDS)
            limit = self._began + (self._limits.time_limit or math.inf)
            ends.append(max(self._breach[0] if self._breach else limit, now) + self._grace)
        return min(ends, default=math.inf) - now + BLOCKED_SECONDS

    @contextmanager
    def enforced(self, on_tick: Callable[[], None] = lambda: None) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=(on_tick,), name="deadline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            thread.join(1)

    def _run(self, on_tick: Callable[[], None]) -> None:
        last, excused = time.monotonic(), False
        while not self._ended.wait(_TICK_SECONDS):
            # If this thread stood still too, as under SIGSTOP, give the loop its turn first.
            # Never twice in a row, or a loop of calls that each keep the GIL would go on for ever.
            excused = not excused and time.monotonic() - last > BLOCKED_SECONDS
            last = time.monotonic()
            self._notice_calls()
            if not excused and (verdict := self._verdict()):
                end_by_force(f"{verdict}\n{self._evidence()}", self.before_forced_exit)
            on_tick()

    def _notice_calls(self) -> None:
        """Many short blocking calls in a row keep the beat waiting, but the loop is at work."""
        if (progress := self._progress) is not None:
            calls = progress.call_deadlines()
            if calls != self._calls:
                self._calls = calls
                self.beat()

    @property
    def _grace(self) -> float:
        return max(self._stop_timeout, BLOCKED_SECONDS)

    def _verdict(self) -> str | None:
        """Why the process must be ended now, if it must."""
        now, progress = time.monotonic(), self._progress
        for at, cause in self._fixed_ends:
            if now >= at:
                return f"still running {cause}"
        if progress is None:
            return None
        blocked = max(self.blocked_seconds, progress.asyncio_blocked_seconds)
        if blocked < BLOCKED_SECONDS:
            # A second more, to store the stuck message's attempt.
            if progress.overdue_seconds() > STUCK_SECONDS + 1 and progress.only_stuck_calls_left():
                return "a handler is past its timeout, and does not end"
            return None
        if (
            progress.overdue_seconds() > STUCK_SECONDS
            or blocked > progress.longest_timeout + STUCK_SECONDS
        ):
            return f"the loop is blocked past a handler's timeout, for {blocked:.0f} s now"
        if reason := self._limits.breach(memory=resident_memory(), uptime=now - self._began):
            self.limit_reached(reason)
        if self._breach is not None and min(blocked, now - self._breach[0]) > self._grace:
            return f"the loop is blocked past a limit, for {blocked:.0f} s now: {self._breach[1]}"
        return None

    def _evidence(self) -> str:
        """The stacks that show what is stuck."""
        main = threading.main_thread().ident
        calls = self._progress.describe_calls(main) if self._progress else ""
        if calls and self.blocked_seconds < BLOCKED_SECONDS:
            return calls
        stack = thread_stack(main)
        if stack and stack in calls:
            return calls
        # No handler is to blame, so look at the lifespan, the actors and the user's threads.
        tasks = busy_tasks(self.main_task) if self.main_task else ()
        others = "\n".join(list(dict.fromkeys([*busy_threads(), *tasks]))[:10])
        calls = calls or (self._progress.describe_actors() if self._progress else "")
        return calls + (others or f"The main thread is at:\n{stack}")


def guard_exit(logs: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
    """Call it last. It ends the process by force if a thread then keeps Python from exiting."""

    def give_up() -> None:
        others = [t for t in threading.enumerate() if not t.daemon and t.is_alive()]
        stacks = [f"{t.name} is at:\n{thread_stack(t.ident)}" for t in others]
        main = f"The main thread is at:\n{thread_stack(threading.main_thread().ident)}"
        with logs():
            end_by_force(f"a thread holds up the exit\n{''.join(stacks) or main}", [])

    timer = threading.Timer(CLEAN_UP_SECONDS, give_up)
    timer.daemon = True
    timer.start()


def kill_if_the_gil_is_held(seconds: float) -> None:
    """Call it again within `seconds`, or a timer that needs no GIL prints stacks and exits 1."""
    seconds = max(seconds, _SHORTEST_GIL_SECONDS)
    with suppress(RuntimeError, OSError, ValueError):  # there is no standard error
        faulthandler.dump_traceback_later(min(seconds, 1e6), exit=True, file=2)


def end_by_force(why: str, hooks: list[Callable[[], object]]) -> NoReturn:
    def log_and_flush() -> None:
        reason, _, stacks = why.partition("\n")
        record = logger.logger.makeRecord(
            logger.name, logging.ERROR, __file__, 0,
            "Ended by force: %s. Any messages in flight will be delivered again", (reason,), None,
            sinfo=stacks.rstrip() or None,
        )  # fmt: skip
        if logger.isEnabledFor(logging.ERROR):
            logger.logger.handle(record)
        sys.stdout.flush()
        for hook in hooks:
            hook()

    # A full pipe may be the very thing that blocks the loop, so do not wait long for the write.
    writer = threading.Thread(target=log_and_flush, daemon=True)
    writer.start()
    writer.join(2)
    os._exit(ExitCode.FORCED)
