"""A running worker, as the rest of the program sees it."""

from collections.abc import Mapping

import trio

from ..actors.snapshots import ActorTree
from ..actors.system import ActorSystem
from ..messenger.receiver.group import ReceiverGroup, ReceiverStatistics
from ..messenger.transport import Transport
from .sending import Sender


class WorkerHandle(Sender):
    """What `await nursery.start(worker.run)` returns. It can `send` until the run returns."""

    def __init__(
        self,
        transports: Mapping[str, Transport],
        system: ActorSystem,
        group: ReceiverGroup,
        timeout: float,
    ) -> None:
        super().__init__(transports)
        self._system = system
        self._group = group
        self._timeout = timeout

    def shutdown(self, timeout: float | None = None, *, reason: str = "shutdown requested") -> None:
        """Stop fetching, and cancel the handlers that still run in `timeout` seconds.

        The default is the `shutdown_timeout` given to `run`, or else 10.
        """
        self._system.shutdown(self._timeout if timeout is None else timeout, reason=reason)

    async def wait_stopping(self) -> str:
        """Wait until the worker begins to stop, on a limit or otherwise. Returns the reason."""
        with trio.CancelScope() as wait, self._system.on_shutdown(wait.cancel):
            await self._system.wait_stopped()
        return str(self._system.shutdown_reason)

    def statistics(self) -> ReceiverStatistics:
        return self._group.statistics()

    def tree(self) -> ActorTree:
        return self._system.tree()
