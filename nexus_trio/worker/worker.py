"""The object that users write their program around."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, TypeVar

import trio

from ..actors.checks import require
from ..actors.context import Behavior
from ..actors.errors import ConfigurationError, NexusError
from ..actors.events import EventListener
from ..actors.mailbox import Mailbox
from ..actors.system import ActorSystem, open_actor_system
from ..lifecycle.memory import resident_memory
from ..lifecycle.thresholds import LifecycleThresholds, format_bytes
from ..lifecycle.watchdog import LifecycleWatchdog
from ..messenger.errors import TransportError
from ..messenger.receiver.actor import ReceiverActor
from ..messenger.receiver.config import ReceiverActorConfig
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.retry import RetryPolicy
from ..messenger.routing import MapMessageRouter, Route
from ..messenger.serializer import JsonSerializer, require_message_class
from ..messenger.transport import Transport
from ..transports.memory import MemoryBroker
from ..transports.opening import open_transport, parse_dsn
from .endpoint import Endpoint
from .handle import WorkerHandle
from .handlers import HandlerActor, Registration
from .signatures import message_class, name_of

F = TypeVar("F", bound=Callable[..., Awaitable[object]])
B = TypeVar("B", bound=Behavior[Any])

Lifespan = Callable[[], AbstractAsyncContextManager[Any]]

STOP_SECONDS = 10
RECYCLE_SECONDS = 600
MEMORY_CHECK_SECONDS = 0.2


class MemoryLimitError(NexusError):
    """The worker is over its memory limit before it has handled anything."""


class Worker:
    """Handlers for the messages in a queue. Making one opens nothing.

    `lifespan()` gives an async context manager, which `run` enters once, before any fetch.
    `events` is given every event of the actors, the receiver and the watchdog.
    """

    def __init__(
        self,
        dsn: str | Endpoint,
        *,
        lifespan: Lifespan | None = None,
        retry: RetryPolicy = RetryPolicy(),  # noqa: B008 (it is frozen)
        events: EventListener | None = None,
    ) -> None:
        self.endpoint = endpoint = dsn if isinstance(dsn, Endpoint) else Endpoint(dsn)
        self.dsn = endpoint.dsn
        self.lifespan = lifespan
        self.events = events
        self._config = ReceiverActorConfig(retry=retry)
        own_queue = {"broker": MemoryBroker()} if parse_dsn(self.dsn).scheme == "memory" else {}
        self._options = {**own_queue, **(endpoint.options or {})}
        self._registrations: list[Registration] = []
        #: Knows the types of all handlers and actors registered so far.
        self.serializer = JsonSerializer()

    def handler(self, function: F) -> F:
        """Call `function` for each message of the class that its parameter is annotated with."""
        types = (message_class(function),)
        self._register(Registration(name_of(function), types, HandlerActor(function)))
        return function

    def actor(self, *types: type) -> Callable[[B], B]:
        """Route `types` to an actor. A second parameter, if it has one, is the lifespan's value."""
        if not types or not all(isinstance(cls, type) for cls in types):
            raise ConfigurationError("name the actor's message types: @worker.actor(OrderPlaced)")
        for cls in types:
            require_message_class(cls)

        def register(behavior: B) -> B:
            name, arity = name_of(behavior), len(inspect.signature(behavior).parameters)
            is_async = inspect.iscoroutinefunction(behavior)
            if not is_async or arity not in (1, 2):
                raise ConfigurationError(f"the actor {name} must look like: async def {name}(ctx)")
            self._register(Registration(name, types, behavior, takes_state=arity == 2))
            return behavior

        return register

    def connect(self) -> AbstractAsyncContextManager[Transport]:
        """Open the transport alone, to send or to inspect. The lifespan is not entered."""
        return open_transport(self.dsn, self.serializer, options=self._options)

    async def run(
        self,
        *,
        thresholds: LifecycleThresholds | None = None,
        until_empty: bool = False,
        poll_interval: float = 0.1,
        shutdown_timeout: float | None = None,
        task_status: trio.TaskStatus[WorkerHandle] = trio.TASK_STATUS_IGNORED,
    ) -> str:
        """Handle messages until a limit, an empty queue or a shutdown, and return the reason.

        Cancelling it cancels the running handlers, and hands their messages back.
        """
        if not self._registrations:
            raise ConfigurationError("this worker has no handlers; add one with @worker.handler")
        limits = thresholds or LifecycleThresholds.none()
        config = self._config.with_poll_interval(poll_interval)
        stop_timeout, recycle_timeout = float(STOP_SECONDS), float(RECYCLE_SECONDS)
        if shutdown_timeout is not None:
            require("shutdown_timeout", shutdown_timeout)
            stop_timeout = recycle_timeout = shutdown_timeout

        async with AsyncExitStack() as stack:
            transport = await stack.enter_async_context(self.connect())
            await transport.prepare()
            state = await self._enter_lifespan(stack)
            _require_memory_to_spare(limits)
            system = await stack.enter_async_context(open_actor_system(self.events))

            # They stop in the reverse of this order: the receiver first, the watchdog last.
            watchdog = system.spawn(
                LifecycleWatchdog(
                    limits, check_interval=MEMORY_CHECK_SECONDS, shutdown_timeout=recycle_timeout
                ),
                name="watchdog",
            )
            router = self._spawn_handlers(system, state, config)
            group = ReceiverGroup(limits.message_limit, limits.failure_limit)
            system.spawn(
                ReceiverActor(transport, router, config, processed_listener=watchdog, group=group),
                name="default-receiver",
            )
            task_status.started(WorkerHandle(system, group, stop_timeout))

            if until_empty:
                with trio.CancelScope() as scope, system.on_shutdown(scope.cancel):
                    await _wait_empty(group, transport, poll_interval)
                    system.shutdown(recycle_timeout, reason="the queue is empty")
            await system.wait_stopped()
        return str(system.shutdown_reason)

    def _register(self, new: Registration) -> None:
        for old in self._registrations:
            if shared := [cls.__name__ for cls in new.types if cls in old.types]:
                raise ConfigurationError(
                    f"{old.name} and {new.name} both handle {shared[0]}; "
                    "a message has one handler, which may call others"
                )
        self.serializer = JsonSerializer(*self.serializer.types.values(), *new.types)
        self._registrations.append(new)

    async def _enter_lifespan(self, stack: AsyncExitStack) -> Any:
        if self.lifespan is None:
            return None
        try:
            inspect.signature(self.lifespan).bind()
        except TypeError:
            usable = False
        else:
            usable = not inspect.iscoroutinefunction(self.lifespan)
        manager = self.lifespan() if usable else None
        if not isinstance(manager, AbstractAsyncContextManager):
            raise ConfigurationError(
                "the lifespan must be a function of no arguments, "
                "decorated with @contextlib.asynccontextmanager"
            )
        return await stack.enter_async_context(manager)

    def _spawn_handlers(
        self, system: ActorSystem, state: object, config: ReceiverActorConfig
    ) -> MapMessageRouter:
        mailbox = Mailbox(capacity=config.max_in_flight)  # the receiver's window is the real bound
        routes, names = [], {"watchdog"}
        for number, each in enumerate(self._registrations, 1):
            name = f"{each.name}-{number}" if each.name in names else each.name
            names.add(name)
            args = (state,) if each.takes_state else ()
            ref = system.spawn(each.behavior, *args, name=name, mailbox=mailbox)
            routes += [Route(cls, ref) for cls in each.types]
        return MapMessageRouter(*routes)


def _require_memory_to_spare(limits: LifecycleThresholds) -> None:
    limit = limits.memory_limit_bytes
    if limit is not None and (size := resident_memory()) >= limit:
        raise MemoryLimitError(
            f"the memory limit of {format_bytes(limit)} is below the {format_bytes(size)} that "
            "the worker needs to start, so it would recycle for ever; raise the limit"
        )


async def _wait_empty(group: ReceiverGroup, transport: Transport, poll_interval: float) -> None:
    """Wait until nothing is ready, delayed or in flight, with this worker or any other."""
    while True:
        await group.wait_idle()
        try:
            counts = await transport.statistics()
        except TransportError:
            pass  # the receiver logs it, and waits for the broker
        else:
            if not (counts.ready or counts.delayed or counts.in_flight):
                return
        await trio.sleep(poll_interval)
