"""What an actor system tells the world: events, log lines, metrics and traces."""

import logging
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar

from opentelemetry import metrics, trace

from .._util.errors import describe
from .._util.logs import Logger
from .._util.otel import get_meter, get_tracer
from .._util.throttle import ThrottledLog
from .events import EventListener

logger = Logger("nexus_trio.actors")

#: Gets every event, and also the finer ones that only the test kit wants.
Observer = Callable[[object], None]

#: A system reports to the observer of the task that opened it.
current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)

#: Set by a task that only takes a reading, every so many seconds. Its timer ends no deadlock.
measures_every: ContextVar[float] = ContextVar("measures_every")


class Reporter:
    def __init__(
        self,
        listener: EventListener | None,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
    ) -> None:
        self.listener = listener
        self.observer = current_observer.get()
        self.meter = get_meter(meter_provider)
        self.failure_log = ThrottledLog(logger, "actor failures")
        #: By top-level actor.
        self.restarts = Counter[str]()
        #: The actors, and the messages in hand and waiting, that a cancellation has hit.
        self.cut_off = Counter[str]()
        self._listener_log = ThrottledLog(logger, "errors in event listeners")
        self._tracer_provider = tracer_provider
        self._tracer: trace.Tracer | None = None
        self._restarts = self.meter.create_counter(
            "nexus.actor.restarts", "{restart}", "Times that an actor was restarted"
        )

    @property
    def tracer(self) -> trace.Tracer | None:
        self._tracer = self._tracer or get_tracer(self._tracer_provider)
        return self._tracer

    def observe(self, event: object) -> None:
        if self.observer is not None:
            self.observer(event)

    def emit(self, event: object, also: EventListener | None = None) -> None:
        """Give `event` to the system's listener, and to `also`. Their errors change nothing."""
        self.observe(event)
        for listener in (self.listener, None if also == self.listener else also):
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

    def finish(self, *, past_deadline: bool) -> None:
        if past_deadline and self.cut_off:
            logger.warning(
                "The shutdown deadline cut off %d actor(s) and %d message(s) in hand, "
                "with %d more in mailboxes",
                self.cut_off["actors"], self.cut_off["in_hand"], self.cut_off["waiting"],
            )  # fmt: skip
        self.failure_log.flush()
        self._listener_log.flush()
