"""The actor that shuts its system down when a threshold is reached."""

import logging
import math
from collections.abc import Callable

import attrs
import trio

from .._util.checks import require, require_instance, require_positive
from .._util.errors import describe
from .._util.logs import Logger
from .._util.throttle import ThrottledLog
from ..actors.ref import inbox_of
from ..actors.reporting import measures_every
from ..actors.system import ActorContext, ActorSystem
from .memory import resident_memory
from .thresholds import LifecycleThresholds

logger = Logger("nexus_trio.lifecycle")


@attrs.frozen
class MessagesProcessed:
    """A receiver's report: `count` more messages were acked, or parked after their last attempt."""

    count: int


@attrs.frozen
class AttemptsFailed:
    """A receiver's report, sent only to a watchdog: `count` more attempts failed."""

    count: int


@attrs.frozen
class WorkerRecyclingTriggered:
    """The event for a breach. `reason` names the limit and both figures."""

    reason: str


class LifecycleWatchdog:
    """A behavior that calls `system.shutdown(shutdown_timeout)` at the first breach, and stops.

    Memory is read every `check_interval` seconds. The other limits need no tick: counts are
    checked as each report arrives, and the time limit fires at its moment.
    """

    def __init__(
        self,
        thresholds: LifecycleThresholds,
        *,
        check_interval: float = 5,
        shutdown_timeout: float = 10,
        memory_probe: Callable[[], int] | None = None,
    ) -> None:
        require_instance("thresholds", thresholds, LifecycleThresholds)
        require_positive("check_interval", check_interval)
        require("shutdown_timeout", shutdown_timeout)
        self.thresholds = thresholds
        self.check_interval = check_interval
        self.shutdown_timeout = shutdown_timeout
        self.memory_probe = memory_probe or resident_memory

    async def __call__(self, ctx: ActorContext[MessagesProcessed | AttemptsFailed]) -> None:
        inbox_of(ctx.self).read_by = self  # also if a function wraps it
        watch = _Watch(self, ctx)
        ctx.nursery.start_soon(watch.keep_time)
        async for report in ctx:
            if isinstance(report, MessagesProcessed):
                watch.messages += report.count
            elif isinstance(report, AttemptsFailed):
                watch.failures += report.count
            watch.check()


class _Watch:
    """The figures of one running watchdog."""

    def __init__(
        self, settings: LifecycleWatchdog, ctx: ActorContext[MessagesProcessed | AttemptsFailed]
    ) -> None:
        self.memory = self.messages = self.failures = 0
        self._settings = settings
        self._ctx = ctx
        self._started = trio.current_time()
        self._expires = self._started + (settings.thresholds.time_limit or math.inf)
        self._log = ThrottledLog(logger, "errors of the memory probe")

    async def keep_time(self) -> None:
        settings = self._settings
        interval = settings.check_interval if settings.thresholds.memory_limit_bytes else math.inf
        tick = self._started + interval
        # With no time limit and the real probe, this timer must not hide a test's deadlock.
        only_reads_memory = interval < math.inf and self._expires == math.inf
        if only_reads_memory and settings.memory_probe is resident_memory:
            measures_every.set(interval)
        while self._ctx.system.shutdown_reason is None:
            await trio.sleep_until(min(tick, self._expires))
            if trio.current_time() >= tick:
                self._read_memory()
                tick = trio.current_time() + interval
            self.check()

    def _read_memory(self) -> None:
        try:
            self.memory = int(self._settings.memory_probe())
        except Exception as error:
            self._log.log(
                logging.ERROR, "The memory probe failed: %s", describe(error), error=error
            )

    def check(self) -> None:
        system, thresholds, now = self._ctx.system, self._settings.thresholds, trio.current_time()
        uptime = now - self._started
        if now >= self._expires:  # rounding must not put the limit's own moment short of it
            uptime = max(uptime, thresholds.time_limit or 0)
        reason = thresholds.breach(
            memory=self.memory, messages=self.messages, uptime=uptime, failures=self.failures
        )
        if reason is not None and system.shutdown_reason is None:
            recycle(system, reason, self._settings.shutdown_timeout)
            self._ctx.stop()


def recycle(system: ActorSystem, reason: str, timeout: float) -> None:
    """Announce a recycle and begin the shutdown, unless one has begun."""
    if system.shutdown_reason is None:
        logger.info("Recycling the worker: %s", reason)
        system.reporter.emit(WorkerRecyclingTriggered(reason))
        system.reporter.meter.create_counter(
            "nexus.messenger.worker.recycles", "{recycle}", "Shutdowns begun by a limit"
        ).add(1)
        system.shutdown(timeout, reason=reason)
