"""The root of the actor tree, and its shutdown."""

import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import trio
from opentelemetry import metrics, trace

from .._util.checks import require
from .._util.errors import describe
from .._util.nurseries import open_plain_nursery
from .._util.otel import get_meter, get_tracer
from .._util.throttle import ThrottledLog
from .cell import Cell
from .context import ActorContext, Behavior
from .dead_letters import DeadLetters
from .events import EventListener
from .mailbox import Mailbox
from .observer import current_observer
from .ref import ActorRef
from .snapshots import ActorTree
from .supervision import Supervision

logger = logging.getLogger("nexus_trio.actors")

M = TypeVar("M")


class ActorSystem:
    """A tree of actors. Get one from `open_actor_system`."""

    def __init__(
        self,
        events: EventListener | None,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
    ) -> None:
        self.events = events
        self.observer = current_observer.get()
        self.dead_letters = DeadLetters()
        #: Why the shutdown began, or `None` before it has.
        self.shutdown_reason: str | None = None
        self.meter = get_meter(meter_provider)
        self.failure_log = ThrottledLog(logger, "actor failures")
        self._listener_log = ThrottledLog(logger, "errors in event listeners")
        self._tracer_provider = tracer_provider
        self._tracer: trace.Tracer | None = None
        self._restarts = self.meter.create_counter(
            "nexus.actor.restarts", "{restart}", "Times that an actor was restarted"
        )
        #: By top-level actor.
        self.restarts = Counter[str]()
        self._root = Cell(self, None, "user", self._guard)
        self._guardian: ActorContext[Any] | None = None
        self._scope = trio.CancelScope()
        self._shutdown_callbacks: dict[object, Callable[[], object]] = {}
        self._cut_off = Counter[str]()
        self._stopped = trio.Event()
        if self.observer is not None:
            self.observer.system_opened(self)

    def spawn(
        self,
        behavior: Behavior[M],
        *args: Any,
        name: str | None = None,
        mailbox: Mailbox | None = None,
        supervision: Supervision | None = None,
    ) -> ActorRef[M]:
        """Start `behavior(ctx, *args)` as an actor under `/user`."""
        if self._guardian is None or self._root.halted:
            raise RuntimeError(f"the actor system has stopped ({self.shutdown_reason})")
        return self._guardian.spawn(
            behavior, *args, name=name, mailbox=mailbox, supervision=supervision
        )

    def shutdown(self, timeout: float = 10, *, reason: str = "shutdown requested") -> None:
        """Begin to stop, and cancel what still runs in `timeout` seconds.

        A second call can only bring the deadline closer.
        """
        require("timeout", timeout)
        first, deadline = self.shutdown_reason is None, trio.current_time() + timeout
        if self.has_stopped or not (first or deadline < self._scope.deadline):
            return
        self._scope.deadline = deadline
        self.shutdown_reason = reason if first else self.shutdown_reason
        if self.observer is not None:
            self.observer.shutdown(self)
        if first:
            for callback in list(self._shutdown_callbacks.values()):
                callback()  # receivers stop fetching, and hand back what has not started
            self._root.stop()  # actors drain, from the last spawned to the first

    async def wait_stopped(self) -> None:
        """Wait until a shutdown has run to its end."""
        await self._stopped.wait()

    def tree(self) -> ActorTree:
        """A snapshot of all live actors. Print it to see their mailboxes and restarts."""
        return self._root.tree()

    # The rest is for behaviors that are part of the plumbing, such as a ReceiverActor.

    def mailbox_depths(self) -> Iterator[tuple[str, int]]:
        cells = list(self._root.children.values())
        for cell in cells:
            cells += cell.children.values()
            yield cell.ref.path, cell.depth

    @property
    def has_stopped(self) -> bool:
        return self._stopped.is_set()

    @property
    def deadline(self) -> float:
        """When a shutdown cancels what still runs, on Trio's clock."""
        return self._scope.deadline

    @contextmanager
    def on_shutdown(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `callback` as a shutdown begins, or now if one has."""
        key = object()
        self._shutdown_callbacks[key] = callback
        try:
            if self.shutdown_reason is not None:
                callback()
            yield
        finally:
            del self._shutdown_callbacks[key]

    @property
    def tracer(self) -> trace.Tracer | None:
        """The tracer, or `None` while no provider is set: even no-op spans cost too much."""
        self._tracer = self._tracer or get_tracer(self._tracer_provider)
        return self._tracer

    def emit(self, event: object, also: EventListener | None = None) -> None:
        """Give `event` to the system's listener, and to `also`. Their errors change nothing."""
        if self.observer is not None:
            self.observer.event(event)
        for listener in (self.events, None if also == self.events else also):
            if listener is not None:
                try:
                    listener(event)
                except Exception as error:
                    self._listener_log.log(
                        logging.ERROR, "The listener for %s failed: %s",
                        type(event).__name__, describe(error), error=error,
                    )  # fmt: skip

    def count_restart(self, path: str) -> None:
        # Only the top of the path: actors below it may be one for each customer.
        top = "/".join(path.split("/")[:3])
        self.restarts[top] += 1
        self._restarts.add(1, {"nexus.actor.path": top})

    def count_cut_off(self, *, actors: int = 0, in_hand: int = 0, waiting: int = 0) -> None:
        if self._scope.cancel_called:
            self._cut_off.update(actors=actors, in_hand=in_hand, waiting=waiting)

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        self._root.args = (task_status,)
        try:
            with self._scope:
                await self._root.run()
        finally:
            self.shutdown_reason = self.shutdown_reason or "an error or a cancellation"
            if self._cut_off:
                logger.warning(
                    "The shutdown deadline cut off %d actor(s) and %d message(s) in hand, "
                    "with %d more in mailboxes",
                    self._cut_off["actors"], self._cut_off["in_hand"], self._cut_off["waiting"],
                )  # fmt: skip
            self.failure_log.flush()
            self._listener_log.flush()
            self._stopped.set()

    async def _guard(self, ctx: ActorContext[Any], task_status: trio.TaskStatus[None]) -> None:
        """The behavior of `/user`: it only has children, and stops them as any parent does."""
        self._guardian = ctx
        task_status.started()
        async for _ in ctx:
            pass


@asynccontextmanager
async def open_actor_system(
    events: EventListener | None = None,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> AsyncIterator[ActorSystem]:
    """Run an actor system for the length of the block.

    Leaving the block drains and stops the actors, with no deadline unless `shutdown` has set
    one. An error in the block, or cancelling it, cancels them. A failure that an actor escalates
    to the top is raised here: bare if it is the only one, else in an `ExceptionGroup`.
    """
    system = ActorSystem(events, tracer_provider, meter_provider)
    async with open_plain_nursery() as nursery:
        await nursery.start(system._run)
        yield system
        system.shutdown(math.inf, reason="the block was left")
