"""One run of a worker in this process, from its start-up to the last log line."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress

import attrs
import trio

from ..._util.backoff import Backoff
from ..._util.errors import describe
from ..._util.logs import Logger, duration
from ..._util.nurseries import open_plain_nursery
from ...lifecycle.memory import resident_memory
from ...messenger.errors import TransportError
from ...worker.handle import WorkerHandle, progress_of
from ...worker.health import Health, HealthState
from ...worker.stacks import busy_threads, task_tree
from ...worker.worker import Worker
from ..app import load_worker
from ..monitoring.otel import telemetry_from_environment
from ..monitoring.reports import Phase, Report
from ..terminal.output import count_of, printable_lines
from ..terminal.screen import Screen, share_streams
from .deadline import BEAT_SECONDS, CLEAN_UP_SECONDS, HardDeadline
from .forks import plain_forks
from .reporter import Overseer, Reporter
from .settings import Settings
from .signals import STOP_SIGNALS, Interrupted, Stopper

logger = Logger("nexus_trio.cli")


class WorkerProcess:
    _nursery: trio.Nursery

    def __init__(self, settings: Settings, overseer: Overseer) -> None:
        self._settings = settings
        self._overseer = overseer
        self._deadline = HardDeadline(settings.thresholds, settings.stop_timeout)
        self._reporter = Reporter(overseer, self._deadline)
        self._stopper = Stopper(settings.stop_timeout, self._deadline)
        self._screen: Screen | None = None
        self._handle: WorkerHandle | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._recycle_reason: str | None = None
        #: Once the lifespan is entered, the wait for the word to fetch.
        self._standby: trio.CancelScope | None = None
        self._output_closed = False
        self._was_shut_down = False  # as opposed to ended by an error
        self._began = time.monotonic()
        self._logging = ExitStack()

    def run(self) -> bool:
        """Returns whether it stopped on a limit."""
        settings, stopper = self._settings, self._stopper
        with ExitStack() as stack:
            stack.enter_context(plain_forks(*STOP_SIGNALS, signal.SIGUSR1))
            stack.enter_context(stopper.catching_signals())
            stack.enter_context(self._deadline.enforced(self._reporter.repeat_if_silent))
            stack.callback(self._report_closed_output)  # after the last flush, which may find it
            screen = stack.enter_context(share_streams(on_closed=self._on_closed_output))
            self._screen = screen if settings.draws_live_line else None
            before = signal.signal(signal.SIGUSR1, lambda *_: self._show_tasks())
            stack.callback(signal.signal, signal.SIGUSR1, before)
            try:
                with stopper.interruptible():
                    worker = load_worker(settings.app)
            except Interrupted:
                worker = None
            # The lifespan may set logging up too, so the choice is made once that is entered.
            stack.enter_context(self._logging).enter_context(settings.logging(for_now=True))
            if worker is None:
                self._log_end("a signal")
                return False
            names = settings.symfony.choose_names(worker, settings.names)
            settings.symfony.limit_queues(worker, names)
            settings.symfony.log_flags_without_effect()
            self._settings = attrs.evolve(settings, names=names)
            self._deadline.before_forced_exit.append(
                stack.enter_context(telemetry_from_environment())
            )
            gc.freeze()  # what was imported stays for good, so collections need not go through it
            trio.run(self._main, worker)
        return self._reporter.latest.recycled

    def recycle(self, reason: str) -> None:
        """From any thread."""
        self._deadline.limit_reached(reason)
        self._recycle_reason = reason
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._recycle_if_asked)

    def _recycle_if_asked(self) -> None:
        if self._handle is not None and self._recycle_reason is not None:
            self._handle.recycle(self._recycle_reason)

    async def _main(self, worker: Worker) -> None:
        self._token, reason = trio.lowlevel.current_trio_token(), "an error"
        self._deadline.main_task = trio.lowlevel.current_task()
        try:
            async with open_plain_nursery() as self._nursery:
                with self._stopper.calling(self._stop):
                    reason = await self._run_worker(worker)
                self._nursery.cancel_scope.cancel()
        finally:
            self._deadline.stop_watching()
            self._update(self._leaving() if self._handle else self._reporter.latest.phase)
            self._log_end(reason)

    async def _run_worker(self, worker: Worker) -> str:
        settings, failures = self._settings, 0
        while True:
            try:
                return await worker.run(
                    names=settings.names or None,
                    thresholds=settings.thresholds,
                    until_empty=settings.until_empty,
                    poll_interval=settings.poll_interval,
                    shutdown_timeout=settings.shutdown_timeout,
                    before_fetch=self._stand_by,
                    measure=settings.health is not None,
                    task_status=self,
                )
            except TransportError as error:
                if self._standby is not None or not settings.waits_for_broker:
                    raise
                if not failures:
                    logger.error("Waiting for the broker: %s", error)
                away = Health(HealthState.BROKER_AWAY, describe(error))
                self._reporter.tell(Report(health=away))
            await trio.sleep(Backoff().after(failures := failures + 1))

    async def _stand_by(self) -> None:
        self._logging.close()
        self._logging.enter_context(self._settings.logging())
        with trio.CancelScope() as self._standby:
            self._reporter.tell(Report(Phase.READY, memory=resident_memory()))
            await self._overseer.wait_for_go()

    def started(self, value: WorkerHandle | None = None) -> None:
        """The worker's `task_status`. `nursery.start` would give the handle a moment later,
        and a signal in that moment would cancel a worker that has begun to fetch.
        """
        assert value is not None
        if self._stopper.reason is not None:  # before any receiver has run
            value.shutdown(self._stopper.timeout, reason=self._stopper.reason)
            return
        self._handle, self._began = value, time.monotonic()
        self._deadline.watch(progress_of(value))
        self._update(Phase.CONSUMING)
        logger.info("Consuming with %s", self._settings.app)
        self._nursery.start_soon(self._keep_beating)
        self._nursery.start_soon(self._see_it_stop, value)
        self._recycle_if_asked()
        if self._screen is not None:
            from .live import keep_live_line

            self._nursery.start_soon(keep_live_line, self._screen, value, self._settings.thresholds)

    # Stopping

    def _stop(self) -> None:
        reason, timeout = str(self._stopper.reason), self._stopper.timeout
        if self._handle is None:  # no message is held
            # A lifespan that is entered must be left in peace, or its clean-up could not await.
            (self._standby or self._nursery.cancel_scope).cancel()
            return
        self._handle.shutdown(timeout, reason=reason)
        if timeout:
            logger.info(
                "Stopping: %s. Running handlers have %s; a second Ctrl-C stops at once",
                reason, duration(timeout),
            )  # fmt: skip
        else:
            logger.info("Stopping at once: running handlers are cancelled")

    def _on_closed_output(self) -> None:
        self._output_closed = True
        self._stopper.request("the output was closed")

    def _report_closed_output(self) -> None:
        if self._output_closed:
            self._reporter.tell(attrs.evolve(self._reporter.latest, output_closed=True))

    async def _see_it_stop(self, handle: WorkerHandle) -> None:
        progress = progress_of(handle)

        def stopping() -> None:
            self._was_shut_down, reason = True, str(handle.stop_reason)
            self._deadline.limit_reached(reason)
            self._deadline.end_in(progress.seconds_to_stop() + CLEAN_UP_SECONDS, "the stop began")
            self._update(self._leaving())

        # Not in this task, which would never run again if a handler then blocked the loop.
        with progress.on_stopping(stopping):
            await handle.wait_stopped()
        seconds = self._settings.stop_timeout + CLEAN_UP_SECONDS
        self._deadline.end_in(seconds, "the last handler ended: the lifespan does not end")

    def _leaving(self) -> Phase:
        empty = self._handle is not None and progress_of(self._handle).ran_empty
        return Phase.FINISHED if empty else Phase.LEAVING

    def _log_end(self, reason: str) -> None:
        if self._handle is not None:
            totals = self._handle.statistics()
            logger.info(
                "Stopped: %s. %s processed, %s, %d parked in %s",
                reason,
                count_of(totals.processed, "message"),
                count_of(totals.failed_attempts, "failed attempt"),
                totals.parked,
                duration(time.monotonic() - self._began),
            )
        elif self._stopper.reason is not None and self._settings.processes is None:
            logger.info("Stopped during start-up: %s", self._stopper.reason)

    # Reports

    async def _keep_beating(self) -> None:
        while True:
            await trio.sleep(BEAT_SECONDS)
            self._deadline.beat()
            self._update(self._reporter.latest.phase)

    def _update(self, phase: Phase) -> None:
        if (handle := self._handle) is None:
            return
        recycled = phase is Phase.LEAVING and self._stopper.reason is None and self._was_shut_down
        metrics = tuple(handle.metrics()) if self._settings.health else ()
        processed = handle.statistics().processed
        report = Report(phase, handle.health(), recycled, processed, resident_memory(), metrics)
        self._reporter.tell(report)

    # SIGUSR1

    def _show_tasks(self) -> None:
        def show() -> None:
            lines = [f"Worker {os.getpid()}"]
            if self._handle is not None:
                lines.append(str(self._handle.tree()))
                lines += [f"Running {call}" for call in self._handle.running()]
            if (main_task := self._deadline.main_task) is not None:
                lines += ["Tasks:", *task_tree(main_task, "    ")]
            lines += busy_threads()
            # One write, so that the trees of several processes do not mix.
            print(printable_lines("\n".join(lines)) + "\n", end="", file=sys.stderr, flush=True)

        # A thread works even if the loop is blocked, and the signal may have cut into a write.
        threading.Thread(target=show, daemon=True).start()
