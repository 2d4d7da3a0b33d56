"""One worker process, as its parent sees it."""

import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import attrs
import psutil
import trio

from ..._util.logs import Logger
from ...worker.health import HealthState
from ..monitoring.reports import Phase, Report
from ..monitoring.status import ServiceStatus
from ..monitoring.systemd import VARIABLES
from ..running.deadline import CLEAN_UP_SECONDS
from ..running.settings import Settings
from ..running.signals import AT_ONCE_SECONDS
from .orders import Go, Recycle, Start, from_line, line_of
from .plan import Forecast

logger = Logger("nexus_trio.cli")

START_SECONDS = 600
_TICK_SECONDS = 0.5
# The parent waits this much longer than a worker's own deadline, which explains more.
_MARGIN_SECONDS = 3
# Until a worker has set its handlers up, these would kill it.
_IGNORED_AT_FIRST = "import signal as s; [s.signal(n, s.SIG_IGN) for n in (s.SIGHUP, s.SIGUSR1)]"


class ChildWorker:
    def __init__(self, settings: Settings, generation: int, on_news: Callable[[], None]) -> None:
        self.settings = settings
        #: How many SIGHUPs had come when it loaded its code.
        self.generation = generation
        self.report = Report()
        self.returncode: int | None = None
        self.spawned_at = trio.current_time()
        self.began_at: float | None = None
        self.ended_at = math.inf
        self._on_news = on_news
        self._messages = Forecast(settings.limit)
        self._memory = Forecast(settings.memory_limit)
        self._heard_at = self.spawned_at
        #: It is killed then, unless a report comes first.
        self._kill_at = math.inf
        #: Once it is told to stop, it is killed then whatever it reports.
        self._gone_by = math.inf

        self._socket, theirs = socket.socketpair()
        with theirs:
            # Not Trio's `open_process`: it forks in a thread, whose end would kill the worker.
            # In a session of its own, so that a terminal's Ctrl-C reaches only the parent.
            program = f"{_IGNORED_AT_FIRST}; from {__package__}.child import main; exit(main())"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno()), settings.app],
                stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True,
                env={name: value for name, value in os.environ.items() if name not in VARIABLES},
            )  # fmt: skip
        self.pid = self._process.pid
        # The time limit is the parent's to apply, so that a successor can be ready first.
        self._order(Start(attrs.evolve(settings, time_limit=None), os.getpid()))

    @property
    def is_ready(self) -> bool:
        return self.returncode is None and self.report.phase is Phase.READY

    @property
    def is_leaving(self) -> bool:
        return self.returncode is not None or self.report.phase in (Phase.LEAVING, Phase.FINISHED)

    @property
    def has_finished(self) -> bool:
        return self.report.phase is Phase.FINISHED

    @property
    def time_is_up_at(self) -> float:
        return (self.began_at or math.inf) + (self.settings.time_limit or math.inf)

    def seconds_to_a_limit(self) -> float:
        by_time = self.time_is_up_at - trio.current_time()
        return min(by_time, self._messages.seconds_left(), self._memory.seconds_left())

    def go(self) -> None:
        self.began_at = trio.current_time()
        self._order(Go())

    def recycle(self, reason: str) -> None:
        self._order(Recycle(reason))
        self._kill_unless_heard()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)
        if number in (signal.SIGTERM, signal.SIGINT):
            self._kill_unless_heard()
            # A call into C can keep its signal handlers from running while its reports go on.
            graceful = self.settings.stop_timeout + 2 * CLEAN_UP_SECONDS
            seconds = graceful if number == signal.SIGTERM else AT_ONCE_SECONDS
            self._gone_by = min(self._gone_by, trio.current_time() + seconds + _MARGIN_SECONDS)

    async def watch(self, service: ServiceStatus) -> None:
        """Read its reports until it has exited. If this is cancelled, it is killed."""
        with self._socket:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._read_reports, service)
                    nursery.start_soon(self._kill_when_silent)
                    await trio.to_thread.run_sync(
                        self._process.wait, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                    )
                    nursery.cancel_scope.deadline = (
                        trio.current_time() + 0.05
                    )  # for its last report
            finally:
                self._process.kill()
                self.returncode = self._process.wait()
                self.ended_at = trio.current_time()
                service.remove(self.pid, self.returncode)
                self._on_news()

    async def _read_reports(self, service: ServiceStatus) -> None:
        unfinished = b""
        with suppress(OSError):
            while True:
                await trio.lowlevel.wait_readable(self._socket)
                if not (data := self._socket.recv(2**16)):
                    return
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    self._hear(from_line(line, Report))
                    service.update(self.pid, self.report)
                self._on_news()

    def _hear(self, report: Report) -> None:
        self.report, self._heard_at, self._kill_at = report, trio.current_time(), math.inf
        if report.phase is Phase.CONSUMING:
            self._messages.add(self._heard_at, report.processed)
            self._memory.add(self._heard_at, report.memory)

    def _kill_unless_heard(self) -> None:
        seconds = self.settings.stop_timeout + _MARGIN_SECONDS
        self._kill_at = min(self._kill_at, trio.current_time() + seconds)

    async def _kill_when_silent(self) -> None:
        """Its own deadline is a thread, which cannot run while another keeps the GIL."""
        while True:
            before = trio.current_time()
            await trio.sleep(_TICK_SECONDS)
            now = trio.current_time()
            if (pause := now - before) > 4 * _TICK_SECONDS:
                # The parent stood still, as in a paused container. That is not the worker's time.
                self._heard_at = now
                self._kill_at += pause
                self._gone_by += pause
            if now - self._heard_at > 2 and self._is_over_its_memory():
                self._kill_unless_heard()
            if now > min(self._kill_at, self._heard_at + self.report.max_silence):
                problem = f"has been silent for {now - self._heard_at:.0f} s"
            elif now > self._gone_by:
                problem = "does not stop"
            elif self.report.health.state is HealthState.STARTING and self._is_slow_to_start(now):
                problem = f"is not ready after {START_SECONDS} s"
            else:
                continue
            logger.error(
                "Worker %d %s, and is ended by force. Its stacks follow", self.pid, problem
            )
            self._process.send_signal(signal.SIGUSR2)
            await trio.sleep(0.2)
            self._process.kill()
            return

    def _is_slow_to_start(self, now: float) -> bool:
        return self.report.phase is Phase.STARTING and now > self.spawned_at + START_SECONDS

    def _is_over_its_memory(self) -> bool:
        with suppress(psutil.Error):
            size = psutil.Process(self.pid).memory_info().rss
            return size >= (self.settings.memory_limit or math.inf)
        return False

    def _order(self, order: object) -> None:
        with suppress(OSError):  # it has died, which `watch` will see
            self._socket.sendall(line_of(order))
