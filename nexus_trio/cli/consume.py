"""`nexus-trio consume`."""

import gc
import logging
import time
from typing import Any

import attrs
import click
import trio

from ..actors.nurseries import open_plain_nursery
from ..lifecycle.thresholds import LifecycleThresholds
from ..worker.handle import WorkerHandle
from ..worker.running import STOP_SECONDS
from ..worker.worker import Worker
from .app import load_worker
from .logs import default_logging
from .options import COUNT, SECONDS, SECONDS_OR_ZERO, SIZE, app_argument
from .output import count_of
from .screen import Screen, share_streams
from .signals import Interrupted, Stopper
from .symfony import EPILOG, SymfonyCommand, SymfonyFlags, symfony_options

logger = logging.getLogger("nexus_trio.cli")

# What `--sleep 0` waits. No pause at all would spend a whole core on an empty queue.
SHORTEST_SLEEP = 0.01


@attrs.frozen(kw_only=True)
class Settings:
    """The command line: one field for each argument and option."""

    app: str
    names: tuple[str, ...]
    limit: int | None
    memory_limit: int | None
    time_limit: float | None
    failure_limit: int | None
    sleep: float
    until_empty: bool
    shutdown_timeout: float | None

    @property
    def thresholds(self) -> LifecycleThresholds:
        return LifecycleThresholds(
            memory_limit_bytes=self.memory_limit,
            message_limit=self.limit,
            time_limit=self.time_limit,
            failure_limit=self.failure_limit,
        )


@click.command(cls=SymfonyCommand, epilog=EPILOG)
@app_argument
@click.argument("names", nargs=-1)
@click.option("-l", "--limit", type=COUNT, help="Stop after exactly this many messages.")
@click.option("-m", "--memory-limit", type=SIZE, help="Stop at this much memory, such as 128M.")
@click.option("-t", "--time-limit", type=SECONDS, help="Stop after this long.")
@click.option("-f", "--failure-limit", type=COUNT, help="Stop after this many failed attempts.")
@click.option(
    "--sleep",
    type=SECONDS_OR_ZERO,
    default=0.1,
    show_default=True,
    help="How often to poll when idle.",
)
@click.option(
    "--until-empty", is_flag=True, help="Stop when nothing is ready, delayed or in flight."
)
@click.option(
    "--shutdown-timeout",
    type=SECONDS_OR_ZERO,
    help="How long a stop waits for running handlers. By default a signal waits 10 s, and a "
    "recycle at a limit waits for the handlers' own timeout.",
)
@symfony_options
def consume(**options: Any) -> None:
    """Handle messages until a limit or a signal.

    NAMES are the endpoints to consume, in strict priority order. Without them, all but those with
    consume=False are consumed side by side.

    SIGTERM and Ctrl-C let the running handlers finish. A second Ctrl-C stops at once.
    """
    flags = SymfonyFlags.take_from(options)
    flags.set_environment()
    settings = Settings(**options)
    timeout = settings.shutdown_timeout
    stopper = Stopper(STOP_SECONDS if timeout is None else timeout)
    with (
        stopper.catching_signals(),
        share_streams(on_closed=lambda: stopper.request("the output was closed")) as screen,
    ):
        try:
            with stopper.interruptible():
                worker = load_worker(settings.app)
        except Interrupted:
            with default_logging(quiet=flags.quiet):
                logger.info("Stopped during start-up: %s", stopper.reason)
            return
        settings = attrs.evolve(settings, names=flags.choose_names(worker, settings.names))
        flags.limit_queues(worker, settings.names)
        gc.freeze()  # what was imported stays for good, so collections need not go through it
        with default_logging(quiet=flags.quiet):
            flags.log_idle()
            live = screen if flags.ansi and not flags.quiet else None
            trio.run(_Run(settings, stopper, live).main, worker)


class _Run:
    """One run of a worker, from its start-up to the last log line."""

    _nursery: trio.Nursery

    def __init__(self, settings: Settings, stopper: Stopper, screen: Screen | None) -> None:
        self._settings = settings
        self._stopper = stopper
        self._screen = screen
        self._handle: WorkerHandle | None = None
        self._began = time.monotonic()

    async def main(self, worker: Worker) -> None:
        settings, reason = self._settings, "an error"
        try:
            async with open_plain_nursery() as self._nursery:
                with self._stopper.calling(self._stop):
                    reason = await worker.run(
                        names=settings.names or None,
                        thresholds=settings.thresholds,
                        until_empty=settings.until_empty,
                        poll_interval=settings.sleep or SHORTEST_SLEEP,
                        shutdown_timeout=settings.shutdown_timeout,
                        task_status=self,
                    )
                self._nursery.cancel_scope.cancel()
        finally:
            self._log_end(reason)

    def started(self, value: WorkerHandle | None = None) -> None:
        """The worker's `task_status`. `nursery.start` would give the handle a moment later,
        and a signal in that moment would cancel a worker that has begun to fetch.
        """
        assert value is not None
        if self._nursery.cancel_scope.cancel_called:
            return
        self._handle = value
        logger.info("Consuming with %s", self._settings.app)
        if self._screen is not None:
            from .live import keep_live_line

            self._nursery.start_soon(keep_live_line, self._screen, value, self._settings.thresholds)

    def _stop(self) -> None:
        reason, timeout = str(self._stopper.reason), self._stopper.timeout
        if self._handle is None:  # still connecting or entering the lifespan: no message is held
            self._nursery.cancel_scope.cancel()
            return
        self._handle.shutdown(timeout, reason=reason)
        if timeout:
            logger.info(
                "Stopping: %s. Running handlers have %g s; a second Ctrl-C stops at once",
                reason, timeout,
            )  # fmt: skip
        else:
            logger.info("Stopping at once: running handlers are cancelled")

    def _log_end(self, reason: str) -> None:
        if self._handle is not None:
            totals = self._handle.statistics()
            logger.info(
                "Stopped: %s. %s processed, %s, %d parked in %.1f s",
                reason,
                count_of(totals.processed, "message"),
                count_of(totals.failed_attempts, "failed attempt"),
                totals.parked,
                time.monotonic() - self._began,
            )
        elif self._stopper.reason is not None:
            logger.info("Stopped during start-up: %s", self._stopper.reason)
