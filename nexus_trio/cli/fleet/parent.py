"""The parent process. It never imports the user's code, so it does not grow.

`--processes N` makes N *places*. In each, one worker consumes, and its successor may stand by.
"""

import math
import signal
from collections.abc import AsyncIterator, Callable

import attrs
import trio

from ..._util.backoff import Backoff
from ..._util.errors import ConfigurationError, printable
from ..._util.logs import Logger
from ..._util.nurseries import open_plain_nursery
from ..._util.wakeup import Wakeup
from ..exits import ExitCode
from ..monitoring.status import ServiceStatus
from ..running.settings import Settings
from ..running.signals import STOP_SIGNALS
from .plan import limits_for
from .worker import ChildWorker

logger = Logger("nexus_trio.cli")

FAILED_STARTS = 5
_BACKOFF = Backoff(delay=0.1, max_delay=5)
_STABLE_SECONDS = 60


class Parent:
    _nursery: trio.Nursery

    def __init__(self, settings: Settings, service: ServiceStatus) -> None:
        self._settings = settings
        self._service = service
        self._workers: list[ChildWorker] = []
        self._news = Wakeup()
        #: How many SIGHUPs have come.
        self._generation = 0
        self._reloading = trio.Lock()
        self._places = trio.CancelScope()
        #: How long the last worker took to get ready. `None` until one has.
        self._start_seconds: float | None = None
        self._exit_code = ExitCode.OK
        self._usage_error: str | None = None

    async def run(self) -> ExitCode:
        numbers = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR1)
        with trio.open_signal_receiver(*numbers) as signals:
            async with open_plain_nursery() as self._nursery:
                self._nursery.start_soon(self._handle_signals, signals)
                with self._places:
                    async with open_plain_nursery() as places:
                        for place in range(self._settings.processes or 1):
                            places.start_soon(self._keep_filled, place)

                self._service.stopping()
                last = list(self._workers)
                for worker in last:
                    worker.signal(signal.SIGTERM)
                await self._until(lambda: not self._workers)
                self._nursery.cancel_scope.cancel()
        if self._usage_error is not None:
            raise ConfigurationError(self._usage_error)
        for worker in last:
            self._note_exit(worker)
        return self._exit_code

    async def _keep_filled(self, place: int) -> None:
        """Each round, `current` consumes until a successor takes over."""
        current = await self._start(place, first=True)
        current.go()
        alive, crashes, short_lived = [current], 0, False
        while True:
            if not short_lived:
                await self._until_successor_is_due(current)
            # No more than two processes in a place, or slow handlers would pile them up.
            await self._until(lambda: sum(each.returncode is None for each in alive) < 2)
            # A worker that fails says that it leaves before it exits, so it may count a round late.
            for ended in [each for each in alive if each.returncode is not None]:
                alive.remove(ended)
                stable = ended.ended_at - ended.spawned_at > _STABLE_SECONDS
                crashes = 0 if not ended.returncode else 1 if stable else crashes + 1
            if crashes and current.is_leaving and not current.has_finished:
                await trio.sleep(_BACKOFF.after(crashes))
            if (successor := await self._hand_over(place, current)) is None:
                self._note_exit(current)
                return
            # If workers last less long than they take to start, the next cannot start too soon.
            life = trio.current_time() - (current.began_at or 0)
            short_lived = current.report.recycled and life < self._lead_time and not crashes
            alive.append(current := successor)

    def _note_exit(self, worker: ChildWorker) -> None:
        """The last worker of a place decides the exit code, as it would with no parent."""
        if worker.returncode in (ExitCode.FORCED, -signal.SIGKILL):
            self._exit_code = self._exit_code or ExitCode.FORCED
        elif worker.returncode not in (0, -signal.SIGTERM) and worker.began_at is not None:
            self._exit_code = self._exit_code or ExitCode.FATAL

    async def _until_successor_is_due(self, current: ChildWorker) -> None:
        await self._until(
            lambda: self._must_go(current) or current.seconds_to_a_limit() <= self._lead_time,
            wake_at=current.time_is_up_at - self._lead_time,
        )

    async def _hand_over(self, place: int, current: ChildWorker) -> ChildWorker | None:
        """Returns the successor once it consumes, or `None` if none is needed any more."""
        lost = 0
        while not current.has_finished:
            if current.generation < self._generation and not current.is_leaving:
                async with self._reloading:  # one place at a time
                    successor = await self._start(place)
            else:
                successor = await self._start(place)
            await self._until(
                lambda: self._must_go(current) or not successor.is_ready,  # noqa: B023
                wake_at=current.time_is_up_at,
            )
            outdated = successor.generation < self._generation
            if successor.is_ready and not outdated and not current.has_finished:
                successor.go()
                if not current.is_leaving:
                    current.recycle(self._reason_to_go(current) or "")
                return successor
            if not successor.is_ready:  # it died as it stood by
                await trio.sleep(_BACKOFF.after(lost := lost + 1))
            successor.signal(signal.SIGTERM)
        await self._until(lambda: current.returncode is not None)
        return None

    def _must_go(self, worker: ChildWorker) -> bool:
        return worker.is_leaving or self._reason_to_go(worker) is not None

    def _reason_to_go(self, worker: ChildWorker) -> str | None:
        if worker.generation < self._generation:
            return "received SIGHUP"
        if (over := trio.current_time() - worker.time_is_up_at) < 0:
            return None
        limit = worker.settings.time_limit or 0
        return f"uptime {limit + over:.1f} s reached the limit of {limit:.1f} s"

    @property
    def _lead_time(self) -> float:
        """How long before a worker's limit its successor is started."""
        return 1.5 * (self._start_seconds or 0) + 1

    async def _start(self, place: int, *, first: bool = False) -> ChildWorker:
        """A worker that is ready to fetch. If there is none to be had, this ends all places."""
        for failures in range(1, FAILED_STARTS + 1):
            settings = attrs.evolve(
                limits_for(self._settings, place, first),
                waits_for_broker=self._start_seconds is not None,  # it was there, and will be back
            )
            worker = ChildWorker(settings, self._generation, self._news.set)
            self._workers.append(worker)
            self._nursery.start_soon(self._watch, worker)
            await self._until(lambda: worker.is_ready or worker.returncode is not None)  # noqa: B023
            if worker.is_ready:
                self._start_seconds = trio.current_time() - worker.spawned_at
                return worker
            if worker.report.usage_error is not None and self._start_seconds is None:
                self._usage_error = worker.report.usage_error
                break
            await trio.sleep(_BACKOFF.after(failures))
        else:
            logger.error("Giving up: a worker has failed to start %d times in a row", FAILED_STARTS)
            self._exit_code = ExitCode.FATAL
        self._places.cancel()
        while True:  # the first checkpoint raises `Cancelled`
            await trio.lowlevel.checkpoint()

    async def _watch(self, worker: ChildWorker) -> None:
        await worker.watch(self._service)
        self._workers.remove(worker)
        if worker.report.output_closed:
            self._stop_all("the output was closed")
        code = worker.returncode or 0
        if (error := worker.report.usage_error) is not None:
            if self._start_seconds is not None:  # or else it is the command's own error
                logger.error("Worker %d failed: %s", worker.pid, printable(error))
        elif code and not (code == -signal.SIGTERM and worker.began_at is None):
            how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
            logger.error("Worker %d %s", worker.pid, how)

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                logger.info("Replacing each worker: received SIGHUP")
                self._generation += 1
                self._news.set()
            elif number == signal.SIGUSR1 or (
                number == signal.SIGINT and self._places.cancel_called
            ):
                for worker in self._workers:
                    worker.signal(number)
            else:
                self._stop_all(f"received {signal.Signals(number).name}")

    def _stop_all(self, reason: str) -> None:
        if not self._places.cancel_called:
            logger.info("Stopping all workers: %s", reason)
            self._places.cancel()

    async def _until(self, condition: Callable[[], bool], wake_at: float = math.inf) -> None:
        """Wait for something that only news of a worker, a signal or `wake_at` can bring about."""
        while not condition():
            with trio.move_on_at(max(wake_at, trio.current_time() + 0.001)):
                await self._news.wait()
