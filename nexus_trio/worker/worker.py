"""The object that users write their program around."""

import inspect
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, TypeVar, get_args, overload

import trio

from .._util.checks import require_instance, require_positive
from .._util.errors import ConfigurationError
from ..actors.events import EventListener
from ..actors.system import Behavior
from ..lifecycle.thresholds import LifecycleThresholds
from ..messenger.retry import RetryPolicy
from ..messenger.serializer import JsonSerializer, Serializer
from ..messenger.state import no_state
from ..messenger.transport import Transport
from ..messenger.type_names import class_of, require_message_class
from ..transports.opening import open_transport
from .cron import Cron
from .endpoint import EndpointsGiven, choose_endpoint, endpoint_for, final_endpoint, name_endpoints
from .handle import WorkerHandle
from .handlers import Handler
from .lifespan import Lifespan
from .loops import LoopName
from .middleware import Middleware, checked_middleware
from .options import HandlerOptions
from .producer import TIMEOUT_SECONDS, AsyncProducer, Producer, StandIn
from .running import Plan, Registration, Run
from .schedules import Schedule, ScheduleStatus, status_of
from .signatures import Signature, name_of, returned_class
from .transactions.once import REMEMBER_SECONDS

F = TypeVar("F", bound=Callable[..., object])
B = TypeVar("B", bound=Behavior[Any])


class Worker:
    """Handlers for the messages of one queue, or of several named ones. Making one opens nothing.

    `loop` is where the async handlers, middleware and lifespan run; actors always run on Trio.
    `lifespan()` gives a context manager, which `run` enters once, before any fetch. `events` is
    given every event of the actors, the receivers and the watchdog. Each `middleware(message, ctx)`
    gives a context manager that goes around every call of a handler, the first outermost.
    `ctx.send` copies the `carry_headers` of the message in hand. With `retry_unreadable`, a message
    of an unknown type or shape waits for a newer worker before it is parked. `ctx.once` keeps
    its records for `remember` seconds.
    """

    def __init__(
        self,
        dsn: EndpointsGiven,
        *,
        loop: LoopName = "trio",
        lifespan: Lifespan | None = None,
        retry: RetryPolicy = RetryPolicy(),  # noqa: B008 (it is frozen)
        events: EventListener | None = None,
        middleware: Sequence[Middleware] = (),
        carry_headers: Sequence[str] = (),
        retry_unreadable: RetryPolicy | None = None,
        remember: float | timedelta = REMEMBER_SECONDS,
    ) -> None:
        self.remember = remember.total_seconds() if isinstance(remember, timedelta) else remember
        require_positive("remember", self.remember)
        if loop not in get_args(LoopName):
            raise ConfigurationError(f'loop must be "trio" or "asyncio", not {loop!r}')
        require_instance("retry", retry, RetryPolicy)
        if retry_unreadable is not None:
            require_instance("retry_unreadable", retry_unreadable, RetryPolicy)
        self.middleware = checked_middleware(middleware)
        self.carry_headers = _checked_names(carry_headers)
        self.retry_unreadable = retry_unreadable
        self.endpoints = name_endpoints(dsn)
        self.loop: LoopName = loop
        self.lifespan = lifespan
        self.retry = retry
        self.events = events
        self.registrations: list[Registration] = []
        self.schedules: list[Schedule] = []
        #: For the test kit, which has the worker's producers send to memory.
        self.stand_in: StandIn | None = None

    @property
    def types(self) -> list[type]:
        """The message types that it has a handler or an actor for."""
        return [cls for each in self.registrations for cls in each.types]

    @property
    def annotations(self) -> list[Any]:
        """The same, with the arguments of those that are generic."""
        return [annotation for each in self.registrations for annotation in each.annotations]

    @overload
    def handler(self, function: F, /) -> F: ...

    @overload
    def handler(
        self,
        /,
        *,
        concurrency: int = ...,
        key: Callable[[Any], Hashable] | None = ...,
        timeout: float = ...,
        retry: RetryPolicy | None = ...,
        rate_limit: float | None = ...,
        batch_size: int | None = ...,
        batch_wait: float = ...,
    ) -> Callable[[F], F]: ...

    def handler(
        self,
        function: F | None = None,
        /,
        *,
        concurrency: int = 1,
        key: Callable[[Any], Hashable] | None = None,
        timeout: float = 600,
        retry: RetryPolicy | None = None,
        rate_limit: float | None = None,
        batch_size: int | None = None,
        batch_wait: float = 0.1,
    ) -> F | Callable[[F], F]:
        """Call the function for the messages that its first parameter is annotated with.

        That is a class, a union, or a `list` of either for batches of up to `batch_size` (100),
        which wait `batch_wait` seconds to fill. A plain `def` runs in a thread. Up to
        `concurrency` calls run at once, and `rate_limit` begin in a second. Messages for which
        `key` returns equal values stay in order. A call fails after `timeout` seconds.
        """
        options = HandlerOptions(
            concurrency=concurrency, key=key, timeout=timeout, retry=retry, rate_limit=rate_limit,
            batch_size=batch_size, batch_wait=batch_wait,
        )  # fmt: skip

        def register(function: F) -> F:
            signature = Signature.of(function)
            handler = Handler(function, signature, options)
            self._register(Registration(name_of(function), signature.types, handler))
            return function

        return register if function is None else register(function)

    def actor(self, *types: type) -> Callable[[B], B]:
        """Route `types` to an actor. A second parameter, if it has one, is the lifespan's value."""
        if not types or not all(isinstance(class_of(cls), type) for cls in types):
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

    def schedule(
        self, expression: str, *, tz: str = "UTC", to: str | None = None
    ) -> Callable[[F], F]:
        """Send what `function(due)` returns at each time of a cron expression, in the zone `tz`.

        Each time is sent once, however many workers run. After downtime, only the latest missed
        one is. Without `to`, the message's class chooses the endpoint, as in a send.
        """

        def register(function: F) -> F:
            name = endpoint_for(self.endpoints, returned_class(function), to)
            if not self.endpoints[name].keeps_state:
                raise no_state("a schedule", f"that of the endpoint {name!r}")
            new = Schedule(function, Cron(expression, tz), to, name)
            if any((old.entry, old.endpoint) == (new.entry, name) for old in self.schedules):
                raise ConfigurationError(
                    f"two schedules named {new.name} have the same times; rename one function"
                )
            self.schedules.append(new)
            return function

        return register

    async def schedule_statuses(self) -> list[ScheduleStatus]:
        """Each schedule's last and next time. It connects, so it works only inside Trio."""
        statuses = []
        for name in dict.fromkeys(each.endpoint for each in self.schedules):
            async with self.connect(name) as transport:
                own = (each for each in self.schedules if each.endpoint == name)
                statuses += [await status_of(each, transport) for each in own]
        return statuses

    def connect(self, name: str | None = None) -> AbstractAsyncContextManager[Transport]:
        """Inside Trio, open one endpoint to send or to inspect. The lifespan is not entered."""
        endpoint = self.endpoints[choose_endpoint(self.endpoints, name)]
        return open_transport(endpoint.dsn, self.serializer_for(name), options=endpoint.options)

    def producer(self, *, timeout: float = TIMEOUT_SECONDS) -> Producer:
        """A `Producer` for this worker's endpoints. In the test kit, it sends to memory."""
        return Producer.of(self, self.endpoints, timeout)

    def async_producer(self, *, timeout: float = TIMEOUT_SECONDS) -> AsyncProducer:
        """An `AsyncProducer` for this worker's endpoints. In the test kit, it sends to memory."""
        return AsyncProducer.of(self, self.endpoints, timeout)

    def serializer_for(self, name: str | None = None) -> Serializer:
        endpoint = final_endpoint(self.endpoints, choose_endpoint(self.endpoints, name))
        return endpoint.serializer_of(self.annotations)

    async def run(
        self,
        *,
        names: Sequence[str] | None = None,
        thresholds: LifecycleThresholds | None = None,
        until_empty: bool = False,
        poll_interval: float = 0.1,
        shutdown_timeout: float | None = None,
        before_fetch: Callable[[], Awaitable[object]] | None = None,
        measure: bool = False,
        task_status: trio.TaskStatus[WorkerHandle] = trio.TASK_STATUS_IGNORED,
    ) -> str:
        """Handle messages until a limit, an empty queue or a shutdown, and return the reason.

        `names` chooses the endpoints to consume, in strict priority order; without it, all are
        consumed side by side. Cancelling the run cancels the running handlers, and hands their
        messages back.

        `before_fetch` is awaited once all is ready, so that a standby can wait there. `measure`
        adds durations and lag to `handle.metrics()`, as a meter provider does.
        """
        if not trio.lowlevel.in_trio_task():
            raise ConfigurationError(
                "a worker runs inside Trio, whatever loop its handlers use: "
                "start it with `nexus-trio consume`, or with trio.run(worker.run)"
            )
        limits = thresholds or LifecycleThresholds.none()
        run = Run(self.plan(), names, limits, until_empty, poll_interval, shutdown_timeout)
        return await run.run(task_status, before_fetch, measure)

    def plan(self) -> Plan:
        return Plan(
            self.endpoints, self.connect, self.registrations, self.lifespan, self.retry,
            self.events, self.middleware, self.carry_headers, self.retry_unreadable, self.loop,
            self.remember, self.schedules,
        )  # fmt: skip

    def _register(self, new: Registration) -> None:
        for old in self.registrations:
            if shared := [cls.__name__ for cls in new.types if cls in old.types]:
                raise ConfigurationError(
                    f"{old.name} and {new.name} both handle {shared[0]}; "
                    "a message has one handler, which may call others"
                )
        JsonSerializer(*self.annotations, *new.annotations)  # to name a bad type at its decorator
        self.registrations.append(new)


def _checked_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise ConfigurationError('carry_headers takes a list of names, such as ["x-request-id"]')
    if "type" in map(str.lower, names):
        raise ConfigurationError("carry_headers cannot have `type`: each message has its own")
    return tuple(names)
