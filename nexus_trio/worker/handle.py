"""A running worker, as the rest of the program sees it."""

from collections.abc import Mapping

import trio

from ..actors.snapshots import ActorTree
from ..actors.system import ActorSystem
from ..lifecycle.watchdog import recycle
from ..messenger.asks import COUNTERS as ASK_COUNTERS
from ..messenger.receiver.group import ReceiverGroup, ReceiverStatistics
from ..messenger.transport import Transport
from .endpoint import Endpoint
from .health import Health
from .metrics import Measurements, Metric
from .progress import Progress, RunningCall
from .sending import Sender


class WorkerHandle(Sender):
    """What `await nursery.start(worker.run)` returns. It can `send` until the run returns."""

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        transports: Mapping[str, Transport],
        system: ActorSystem,
        group: ReceiverGroup,
        progress: Progress,
        measurements: Measurements,
        stop_timeout: float,
        recycle_timeout: float,
    ) -> None:
        super().__init__(endpoints, transports)
        self._system = system
        self._group = group
        self._measurements = measurements
        self._stop_timeout = stop_timeout
        self._recycle_timeout = recycle_timeout
        self._progress = progress

    def shutdown(self, timeout: float | None = None, *, reason: str = "shutdown requested") -> None:
        """Stop fetching, and cancel the handlers that still run in `timeout` seconds.

        The default is the `shutdown_timeout` given to `run`, or else 10.
        """
        self._system.shutdown(self._stop_timeout if timeout is None else timeout, reason=reason)

    def recycle(self, reason: str) -> None:
        """Stop as a limit does: running handlers get their `timeout`; it counts as a recycle."""
        recycle(self._system, reason, self._recycle_timeout)

    async def wait_stopped(self) -> None:
        """Wait until all handlers have ended and are acked. The lifespan is left after that."""
        await self._system.wait_stopped()

    @property
    def stop_reason(self) -> str | None:
        return self._system.shutdown_reason

    async def wait_stopping(self) -> str:
        """Wait until the worker begins to stop, on a limit or otherwise. Returns the reason."""
        with trio.CancelScope() as wait, self._system.on_shutdown(wait.cancel):
            await self._system.wait_stopped()
        return str(self._system.shutdown_reason)

    def health(self) -> Health:
        return self._progress.health()

    def metrics(self) -> list[Metric]:
        """Durations and lag are among them only with `measure=True` or a meter provider."""
        asks = (
            Metric(name, "counter", ASK_COUNTERS[name], {"nexus.endpoint": endpoint}, total)
            for (name, endpoint), total in self.ask_counters.totals.items()
        )
        return [*self._measurements.collect(), *asks]

    def running(self) -> list[RunningCall]:
        """The handlers' calls that are under way, the longest first."""
        return self._progress.running_calls()

    def statistics(self) -> ReceiverStatistics:
        return self._group.statistics()

    def tree(self) -> ActorTree:
        return self._system.tree()


def progress_of(handle: WorkerHandle) -> Progress:
    """The inside view, for the command's hard deadline. It is no part of the public interface."""
    return handle._progress
