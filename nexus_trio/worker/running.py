"""One run of a worker: transports, the lifespan, and the actors between them."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import attrs
import trio

from .._util.checks import require
from .._util.errors import ConfigurationError, NexusError
from ..actors.events import EventListener
from ..actors.mailbox import Mailbox
from ..actors.system import ActorSystem, Behavior, open_actor_system
from ..lifecycle.memory import resident_memory
from ..lifecycle.thresholds import LifecycleThresholds, format_bytes
from ..lifecycle.watchdog import LifecycleWatchdog
from ..messenger.errors import TransportError
from ..messenger.receiver.actor import ReceiverActor
from ..messenger.receiver.config import ReceiverActorConfig
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.retry import RetryPolicy
from ..messenger.routing import MapMessageRouter, Route
from ..messenger.transport import Transport
from ..messenger.type_names import class_of
from .endpoint import Endpoint, choose_endpoint
from .handle import WorkerHandle
from .handlers import Handler, RunResources
from .lifespan import Lifespan, enter_lifespan
from .loops import LoopName, ending_stray_tasks, open_loop
from .metrics import Measurements
from .middleware import Middleware
from .outbox import FORWARD_SECONDS, UNREAD_TYPES, Forwarder, Unread
from .own_asks import OwnAsks
from .progress import Progress
from .schedules import Schedule, keep_schedules

QUEUE_IS_EMPTY = "the queue is empty"
STOP_SECONDS = 10
ACTOR_RECYCLE_SECONDS = 600  # an actor has no timeout of its own
MEMORY_CHECK_SECONDS = 0.2
LONGEST_RECOUNT_SECONDS = 30


class MemoryLimitError(NexusError):
    """The worker is over its memory limit before it has handled anything."""


@attrs.frozen
class Registration:
    """An actor to spawn, and the message types to route to it."""

    name: str
    #: A generic one comes with its arguments.
    annotations: tuple[Any, ...]
    behavior: Behavior[Any]
    #: Whether the behavior's second argument is the lifespan's value.
    takes_state: bool = False

    @property
    def types(self) -> list[type]:
        return list(map(class_of, self.annotations))

    @property
    def timeout(self) -> float:
        behavior = self.behavior
        return behavior.options.timeout if isinstance(behavior, Handler) else ACTOR_RECYCLE_SECONDS


@attrs.frozen
class Plan:
    """What a `Worker` has been told, as it stands when a run begins."""

    endpoints: Mapping[str, Endpoint]
    connect: Callable[[str], AbstractAsyncContextManager[Transport]]
    registrations: Sequence[Registration]
    lifespan: Lifespan | None
    retry: RetryPolicy
    events: EventListener | None
    middleware: Sequence[Middleware]
    carry_headers: Sequence[str]
    retry_unreadable: RetryPolicy | None
    loop: LoopName
    remember: float
    schedules: Sequence[Schedule]


class Run:
    def __init__(
        self,
        plan: Plan,
        names: Sequence[str] | None,
        limits: LifecycleThresholds,
        until_empty: bool,
        poll_interval: float,
        shutdown_timeout: float | None,
    ) -> None:
        self._plan = plan
        self._names, self._outboxes = _names_to_consume(plan, names)
        self._in_priority_order = names is not None and len(self._names) > 1
        self._limits = limits
        self._until_empty = until_empty
        self._config = ReceiverActorConfig(
            poll_interval, retry=plan.retry, retry_unreadable=plan.retry_unreadable
        )
        self._group = ReceiverGroup(
            limits.message_limit, limits.failure_limit, flush_when_dry=until_empty
        )
        self._stop_timeout: float = STOP_SECONDS
        timeouts = [each.timeout for each in plan.registrations]
        self._longest_timeout = max(
            timeouts + [2 * FORWARD_SECONDS for _ in self._outboxes], default=STOP_SECONDS
        )
        # A moment longer, so that a handler's own timeout comes first and uses an attempt.
        self._recycle_timeout = self._longest_timeout + 0.1
        if shutdown_timeout is not None:
            require("shutdown_timeout", shutdown_timeout)
            self._stop_timeout = self._recycle_timeout = shutdown_timeout

    async def run(
        self,
        task_status: trio.TaskStatus[WorkerHandle],
        before_fetch: Callable[[], Awaitable[object]] | None,
        measure: bool,
    ) -> str:
        plan = self._plan
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            transports = {name: await enter(plan.connect(name)) for name in plan.endpoints}
            consumed = {name: transports[name] for name in (*self._outboxes, *self._names)}
            for transport in consumed.values():
                await transport.prepare()
            host = await enter(open_loop(plan.loop))
            state = await enter_lifespan(stack, plan.lifespan, host)
            await enter(ending_stray_tasks(host))
            _require_memory_to_spare(self._limits)
            if before_fetch is not None:
                await before_fetch()

            system = await enter(open_actor_system(plan.events))
            progress = Progress(system, self._group, consumed, self._longest_timeout, host)
            measurements = Measurements(system, self._group, consumed, measure)
            handle = WorkerHandle(
                plan.endpoints, transports, system, self._group, progress, measurements,
                self._stop_timeout, self._recycle_timeout,
            )  # fmt: skip
            if measurements.wanted:
                system.spawn(measurements.keep_gauges, name="gauges")
            resources = RunResources(
                state, handle, self._group, self._recycle_timeout, progress, measurements,
                plan.middleware, {name.lower() for name in plan.carry_headers}, host, plan.remember,
                _subscriptions(plan, transports),
                OwnAsks({name: transports[name] for name in self._names}, self._group, system),
            )  # fmt: skip
            self._spawn(system, resources, transports)
            task_status.started(handle)

            if self._until_empty:
                with trio.CancelScope() as scope, system.on_shutdown(scope.cancel):
                    await self._wait_empty(consumed.values())
                    progress.ran_empty = system.shutdown_reason is None
                    system.shutdown(self._recycle_timeout, reason=QUEUE_IS_EMPTY)
            await system.wait_stopped()
        return str(system.shutdown_reason)

    def _spawn(
        self, system: ActorSystem, resources: RunResources, transports: dict[str, Transport]
    ) -> None:
        """They stop in the reverse of this order: the receivers first, the watchdog last."""
        watchdog = system.spawn(
            LifecycleWatchdog(
                self._limits,
                check_interval=MEMORY_CHECK_SECONDS,
                shutdown_timeout=self._recycle_timeout,
            ),
            name="watchdog",
        )
        routes = self._spawn_handlers(system, resources)
        # Reports wake two tasks for each batch of acks, and only these limits need them.
        counts = self._limits.message_limit is not None or self._limits.failure_limit is not None
        listener = watchdog if counts else None

        if self._plan.schedules:
            system.spawn(keep_schedules, self._plan.schedules, resources.sender, name="schedules")

        def receive(name: str, routes: list[Route], rank: int | None) -> None:
            receiver = ReceiverActor(
                transports[name], MapMessageRouter(*routes), self._config,
                processed_listener=listener, group=self._group, rank=rank,
            )  # fmt: skip
            system.spawn(receiver, name=f"{name}-receiver")

        for name, to in self._outboxes.items():
            transports[name].serializer = Unread(transports[name].serializer)
            forwarder = system.spawn(
                Forwarder(to, transports[to], self._group, resources.progress.forwarding_troubles),
                name=f"{name}-forwarder",
                mailbox=Mailbox(capacity=self._config.max_in_flight),
            )
            receive(name, [Route(cls, forwarder) for cls in UNREAD_TYPES], None)
        for rank, name in enumerate(self._names):
            receive(name, routes, rank if self._in_priority_order else None)

    def _spawn_handlers(self, system: ActorSystem, resources: RunResources) -> list[Route]:
        # The receivers' windows are the real bound.
        mailbox = Mailbox(capacity=self._config.max_in_flight * max(len(self._names), 1))
        routes, taken = [], {"watchdog", "gauges", "schedules"}
        for number, each in enumerate(self._plan.registrations, 1):
            name = f"{each.name}-{number}" if each.name in taken else each.name
            taken.add(name)
            args, key, retry = [resources.state] if each.takes_state else [], None, None
            if isinstance(handler := each.behavior, Handler):
                lasting = handler.lasting_name(one.behavior for one in self._plan.registrations)
                args, key, retry = [resources, lasting], handler.options.key, handler.options.retry
            ref = system.spawn(each.behavior, *args, name=name, mailbox=mailbox)
            routes += [Route(cls, ref, key=key, retry=retry) for cls in each.types]
        return routes

    async def _wait_empty(self, transports: Collection[Transport]) -> None:
        """Wait until nothing is ready, delayed or in flight, with this worker or any other."""
        quiet_since = trio.current_time()
        while transports:
            await self._group.wait_idle()
            # If anything is handled meanwhile, it may send to a queue that is already counted.
            fetched = self._group.fetched
            try:
                counts = [await transport.statistics() for transport in transports]
            except TransportError:
                pass  # the receiver logs it, and waits for the broker
            else:
                left = any(each.ready or each.delayed or each.in_flight for each in counts)
                if not left and fetched == self._group.fetched:
                    return
            # A retry may be hours away, so the longer nothing comes, the less often it counts.
            pause = min((trio.current_time() - quiet_since) / 10, LONGEST_RECOUNT_SECONDS)
            with trio.move_on_after(max(pause, self._config.poll_interval)):
                await self._group.wait_fetched(fetched)
                quiet_since = trio.current_time()
                await trio.sleep(self._config.poll_interval)


def _names_to_consume(plan: Plan, names: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """The endpoints to handle; and the outboxes, each with its target, whatever `names` says."""
    consumable = {name: each.forward_to for name, each in plan.endpoints.items() if each.consume}
    outboxes = {name: to for name, to in consumable.items() if to is not None}
    if isinstance(names, str):
        raise ConfigurationError(f"expected a list of endpoint names, such as [{names!r}]")
    for name in names or ():
        if choose_endpoint(plan.endpoints, name) not in consumable:
            raise ConfigurationError(f"the endpoint {name!r} is only sent to: it has consume=False")
    chosen = [
        n for n in (consumable if names is None else dict.fromkeys(names)) if n not in outboxes
    ]
    if not plan.registrations:
        if not (outboxes or plan.schedules) or (names and chosen):
            raise ConfigurationError("this worker has no handlers; add one with @worker.handler")
        return [], outboxes
    if not chosen and not outboxes:
        raise ConfigurationError("there is no endpoint to consume")
    return chosen, outboxes


def _subscriptions(plan: Plan, transports: Mapping[str, Transport]) -> list[tuple[str, ...]]:
    names = (name for name, each in plan.endpoints.items() if each.consume and not each.forward_to)
    return [each for name in names for each in transports[name].subscriptions]


def _require_memory_to_spare(limits: LifecycleThresholds) -> None:
    limit = limits.memory_limit_bytes
    if limit is not None and (size := resident_memory()) >= limit:
        raise MemoryLimitError(
            f"the memory limit of {format_bytes(limit)} is below the {format_bytes(size)} that "
            "the worker needs to start, so it would recycle for ever; raise the limit"
        )
