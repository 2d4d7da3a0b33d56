"""The latest report of each worker, and what they add up to. Any thread may call it."""

import operator
import threading
import time
from collections.abc import Iterable

import attrs

from ...worker.health import Health, HealthState
from ...worker.metrics import OF_THE_BROKER, Metric
from .reports import Phase, Report

#: A worker that has not reported for this long is stalled.
SILENT_SECONDS = 10

_Series = tuple[str, tuple[tuple[str, str], ...]]
# What is true of the fleet is the first of these that is true of any worker.
_PRECEDENCE = (
    HealthState.PAUSED, HealthState.BLOCKED, HealthState.WORKING, HealthState.IDLE,
    HealthState.BROKER_AWAY, HealthState.STARTING, HealthState.STALLED, HealthState.STOPPING,
)  # fmt: skip


class ServiceStatus:
    def __init__(self, alone: bool) -> None:
        """`alone`: its one worker is the whole service, which ends when that does."""
        self._alone = alone
        #: Whether the service as a whole is on its way out, and whether it ever got going.
        self.is_ending = self.has_consumed = False
        self._lock = threading.Lock()
        self._reports: dict[int, tuple[Report, float]] = {}
        #: The counts of workers that are gone, so that no counter falls at a recycle.
        self._past: dict[_Series, Metric] = {}
        self._recycles = self._crashes = 0

    def update(self, pid: int, report: Report) -> None:
        with self._lock:
            before, _ = self._reports.get(pid, (Report(), 0))
            self._recycles += report.recycled and not before.recycled
            self._reports[pid] = (report, time.monotonic())
            self.has_consumed |= report.phase is Phase.CONSUMING
            # Not at a recycle: systemd would cut its long wait for handlers to the stop timeout.
            leaving = report.phase in (Phase.LEAVING, Phase.FINISHED) and not report.recycled
            self.is_ending |= self._alone and leaving

    def remove(self, pid: int, exit_code: int) -> None:
        with self._lock:
            report, _ = self._reports.pop(pid, (Report(), 0))
            self._crashes += exit_code != 0 and report.phase is not Phase.STARTING
            _add_up(self._past, (metric for metric in report.metrics if metric.kind != "gauge"))

    def stopping(self) -> None:
        self.is_ending = True

    def workers(self) -> dict[int, Health]:
        with self._lock:
            return {pid: _health(*entry) for pid, entry in self._reports.items()}

    def running(self) -> list[dict[str, object]]:
        """The calls of all workers as they last reported them, the longest first."""
        with self._lock:
            calls = [(pid, c) for pid, (report, _) in self._reports.items() for c in report.running]
        calls.sort(key=lambda each: -each[1].seconds)
        return [{**attrs.asdict(call), "pid": pid} for pid, call in calls]

    def health(self) -> Health:
        """Ready while any worker is. Not live only if all that should be consuming are stalled."""
        if self.is_ending and not self._alone:
            return Health(HealthState.STOPPING)
        return min(
            self.workers().values(),
            key=lambda health: _PRECEDENCE.index(health.state),
            default=Health(HealthState.STARTING),
        )

    def metrics(self) -> list[Metric]:
        states = [health.state for health in self.workers().values()]
        with self._lock:
            reports = [report for report, _ in self._reports.values()]
            series, recycles, crashes = dict(self._past), self._recycles, self._crashes
        _add_up(series, (metric for report in reports for metric in report.metrics))
        memory = max((report.memory for report in reports), default=0)
        prefix = "nexus.messenger.worker"
        return [
            *series.values(),
            Metric(f"{prefix}.recycles", "counter", "Shutdowns begun by a limit", {}, recycles),
            Metric(f"{prefix}.crashes", "counter", "Workers that ended uncleanly", {}, crashes),
            Metric(f"{prefix}.largest_bytes", "gauge", "The largest worker's RSS", {}, memory),
            *(
                Metric(f"{prefix}s", "gauge", "Workers", {"state": state}, states.count(state))
                for state in HealthState
            ),
        ]


def _health(report: Report, at: float) -> Health:
    if (silence := time.monotonic() - at) > SILENT_SECONDS and report.phase is not Phase.STARTING:
        return Health(HealthState.STALLED, f"no report for {silence:.0f} s")
    return report.health


def _add_up(series: dict[_Series, Metric], metrics: Iterable[Metric]) -> None:
    for metric in metrics:
        key = (metric.name, tuple(sorted(metric.attributes.items())))
        if old := series.get(key):
            combine = max if metric.name in OF_THE_BROKER else operator.add
            buckets = tuple(map(operator.add, old.buckets, metric.buckets))
            metric = attrs.evolve(metric, value=combine(old.value, metric.value), buckets=buckets)
        series[key] = metric
