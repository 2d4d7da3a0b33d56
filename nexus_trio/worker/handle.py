"""A running worker, as the rest of the program sees it."""

from ..actors.snapshots import ActorTree
from ..actors.system import ActorSystem
from ..messenger.receiver.group import ReceiverGroup, ReceiverStatistics


class WorkerHandle:
    """What `await nursery.start(worker.run)` returns."""

    def __init__(self, system: ActorSystem, group: ReceiverGroup, timeout: float) -> None:
        self._system = system
        self._group = group
        self._timeout = timeout

    def shutdown(self, timeout: float | None = None, *, reason: str = "shutdown requested") -> None:
        """Stop fetching, and cancel the handlers that still run in `timeout` seconds.

        The default is the `shutdown_timeout` given to `run`, or else 10.
        """
        self._system.shutdown(self._timeout if timeout is None else timeout, reason=reason)

    def statistics(self) -> ReceiverStatistics:
        return self._group.statistics()

    def tree(self) -> ActorTree:
        return self._system.tree()
