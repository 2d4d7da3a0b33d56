"""A worker's figures, for OpenTelemetry and for whoever asks the handle."""

import bisect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal

import attrs
import trio
from opentelemetry import metrics

from .._util.errors import NexusError
from .._util.otel import is_set_up
from ..actors.reporting import measures_every
from ..actors.system import ActorContext, ActorSystem
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.transport import Transport

#: The upper bounds of the duration histogram's buckets, in seconds.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 600)
DURATION = "messaging.process.duration"
OLDEST_AGE = "nexus.messenger.oldest_age"
#: These describe the queue, so several workers' values are not added up as their others are.
OF_THE_BROKER = ("nexus.messenger.lag", OLDEST_AGE)
_GAUGES = {
    "nexus.actor.mailbox.depth": "Messages waiting in a mailbox",
    "nexus.messenger.messages.in_flight": "Messages that a receiver holds",
    "nexus.messenger.lag": "Messages that are ready in the broker",
    OLDEST_AGE: "Seconds for which the oldest ready message has waited",
}
_LAG_SECONDS = 10
# The SDK takes longer to record a duration than we take to handle a message.
_RECORDED_A_SECOND = 500


@attrs.frozen
class Metric:
    """One series. A histogram's `value` is its sum; its `buckets` are not cumulative."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    attributes: Mapping[str, str]
    value: float
    buckets: tuple[int, ...] = ()


class Durations:
    """How long one handler's calls take. The buckets are exact; OpenTelemetry may get a sample."""

    def __init__(self, system: ActorSystem, attributes: Mapping[str, str]) -> None:
        self._attributes = attributes
        self._buckets = [0] * (len(BUCKETS) + 1)
        self._total = 0.0
        self._histogram = system.reporter.meter.create_histogram(
            DURATION, "s", "Calls of a handler", explicit_bucket_boundaries_advisory=BUCKETS
        )
        self._credit_until = trio.current_time() - 1

    def add(self, began: float, ended: float) -> None:
        seconds = ended - began
        self._total += seconds
        self._buckets[bisect.bisect_left(BUCKETS, seconds)] += 1
        if ended >= self._credit_until:
            self._credit_until = max(self._credit_until, ended - 1) + 1 / _RECORDED_A_SECOND
            self._histogram.record(seconds, self._attributes)

    def metric(self) -> Metric:
        return Metric(
            DURATION, "histogram", "Calls of a handler", self._attributes, self._total,
            tuple(self._buckets),
        )  # fmt: skip


class Measurements:
    """Timing calls and asking brokers for their lag cost something, so they wait until wanted."""

    def __init__(
        self,
        system: ActorSystem,
        group: ReceiverGroup,
        consumed: Mapping[str, Transport],
        wanted: bool,
    ) -> None:
        self._system = system
        self._group = group
        self._consumed = consumed
        for name, transport in consumed.items():
            # Queues of one name, in two files or on two brokers, must not share a series.
            transport.attributes = {**transport.attributes, "nexus.endpoint": name}
        self._durations: dict[str, Durations] = {}
        self._of_brokers: dict[str, dict[str, float | None]] = {}
        self.wanted = wanted or is_set_up(metrics.get_meter_provider())

    def durations_for(self, handler: str) -> Durations | None:
        if not self.wanted:
            return None
        attributes = {
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "nexus.handler": handler,
        }
        if len(self._consumed) == 1:
            attributes.update(*(each.attributes for each in self._consumed.values()))
        # A handler that restarts goes on with its series.
        return self._durations.setdefault(handler, Durations(self._system, attributes))

    def collect(self) -> list[Metric]:
        durations = (each.metric() for each in self._durations.values())
        return [*self._counters(), *self._gauges(), *durations]

    async def keep_gauges(self, ctx: ActorContext[None]) -> None:
        """A behavior."""
        ctx.nursery.start_soon(self._set_gauges)
        for name in self._consumed:
            ctx.nursery.start_soon(self._keep_lag, name)
        async for _ in ctx:
            pass

    async def _set_gauges(self) -> None:
        measures_every.set(1)
        meter = self._system.reporter.meter
        gauges = {
            name: meter.create_gauge(name, "s" if name == OLDEST_AGE else "{message}", description)
            for name, description in _GAUGES.items()
        }
        while True:
            for metric in self._gauges():
                gauges[metric.name].set(metric.value, metric.attributes)
            await trio.sleep(1)

    async def _keep_lag(self, name: str) -> None:
        measures_every.set(_LAG_SECONDS)
        while True:
            found: dict[str, float | None] = {}
            with trio.move_on_after(_LAG_SECONDS), suppress(NexusError):
                found["nexus.messenger.lag"] = (await self._consumed[name].statistics()).ready
                found[OLDEST_AGE] = await self._consumed[name].oldest_age()
            self._of_brokers[name] = found  # no figure is better than an old one
            await trio.sleep(_LAG_SECONDS)

    def _counters(self) -> Iterator[Metric]:
        for receiver in self._group.status():
            for name, description, attributes, total in receiver.counters:
                yield Metric(name, "counter", description, attributes, total)
        for path, count in self._system.reporter.restarts.items():
            attributes = {"nexus.actor.path": path}
            yield Metric("nexus.actor.restarts", "counter", "Restarts", attributes, count)

    def _gauges(self) -> Iterator[Metric]:
        def gauge(name: str, attributes: Mapping[str, str], value: float) -> Metric:
            return Metric(name, "gauge", _GAUGES[name], attributes, value)

        for child in self._system.tree().children:
            depth = sum(actor.mailbox_depth for actor in child)
            yield gauge("nexus.actor.mailbox.depth", {"nexus.actor.path": child.actor.path}, depth)
        for each in self._group.status():
            yield gauge("nexus.messenger.messages.in_flight", each.attributes, each.in_flight)
            for name, value in self._of_brokers.get(each.attributes["nexus.endpoint"], {}).items():
                if value is not None and each.trouble is None:
                    yield gauge(name, each.attributes, value)
