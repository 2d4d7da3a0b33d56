"""The user's own `Worker`, with every endpoint in memory."""

import copy
import random
import traceback
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from datetime import datetime
from functools import partial
from types import EllipsisType
from typing import Any

import attrs
import trio
import trio.testing

from .._util.backoff import chance
from .._util.errors import ConfigurationError, presentable
from .._util.nurseries import open_plain_nursery
from .._util.wakeup import Wakeup
from ..lifecycle.thresholds import LifecycleThresholds
from ..messenger.envelope import Outgoing
from ..messenger.events import MessageConsumed, MessageRetried
from ..messenger.failed import FailedMessage
from ..messenger.formats import read_body
from ..messenger.retry import RetryAfter, root_cause
from ..messenger.sends import Key, encode_key
from ..messenger.transport import MAX_MESSAGE_SIZE, Transport
from ..transports.dsn import parse_size
from ..transports.memory import MemoryBroker, MemoryTransport
from ..transports.opening import parse_dsn
from ..worker.endpoint import choose_endpoint
from ..worker.handle import WorkerHandle
from ..worker.lifespan import Lifespan
from ..worker.schedules import virtual_epoch
from ..worker.sending import Sender
from ..worker.worker import Worker
from .deadlock import failing_on_deadlock
from .faults import NO_FAULTS, Faults
from .real_waits import wait_for_sockets_of_this_task
from .recorder import recording
from .stand_in import MemoryStandIn
from .timeline import Timeline
from .transport import FaultyTransport, SeededTransport, SimulatedProcess

_RESTART_SECONDS = 1
_ERRORS_SHOWN = 3


@attrs.frozen
class ParkedMessage(FailedMessage):
    """`message` is the decoded body, or `None` if it cannot be decoded."""

    message: Any = None


class WorkerUnderTest(Sender):
    """What `open_worker` gives. Its own `send` meets no faults."""

    #: The running worker; after a simulated crash, its successor.
    handle: WorkerHandle

    def __init__(self, worker: Worker, timeline: Timeline) -> None:
        self._queues = {name: _queue_for(worker, name) for name in worker.endpoints}
        super().__init__(worker.endpoints, self._queues)
        self._worker = worker
        self.timeline = timeline
        #: Each message once, in the order in which the broker got the acks.
        self.handled: list[Any] = []
        #: What the worker's own handlers have sent.
        self.sent: list[Any] = []
        self.events: list[Any] = []
        #: Why the worker stopped, or `None` while it runs.
        self.stop_reason: str | None = None
        self._sent_to: dict[str, list[Any]] = {name: [] for name in worker.endpoints}
        self._stand_in = MemoryStandIn(self._queues, self._note_sent)
        self._closing = False
        self._changed = Wakeup()

    async def send_raw(
        self,
        body: bytes | str | None,
        headers: Mapping[str, Any] | None = None,
        *,
        to: str | None = None,
        key: Key = None,
    ) -> None:
        """Queue bytes as another producer might have written them, whatever their size."""
        queue = self._queues[choose_endpoint(self._queues, to)]
        await trio.lowlevel.checkpoint()
        raw = body.encode() if isinstance(body, str) else body
        queue.broker.add(Outgoing(raw, dict(headers or {}), encode_key(key)))

    def sent_to(self, name: str) -> list[Any]:
        return self._sent_to[choose_endpoint(self._queues, name)]

    @property
    def failed(self) -> list[ParkedMessage]:
        """What is in the failed stores."""
        return [
            _decoded(queue, message)
            for queue in self._queues.values()
            for message in queue.broker.failed.values()
        ]

    async def wait_idle(self) -> None:
        """Wait until every message is handled or parked, delays and retries included.

        It also returns if the worker stops, on a limit.
        """
        while True:
            while self.stop_reason is None and self._is_busy():
                await self._changed.wait()
            await trio.testing.wait_all_tasks_blocked()
            if self.stop_reason is not None or not self._is_busy():
                return

    async def wait_stopped(self) -> str:
        """Wait until the worker has stopped, and return the reason."""
        await trio.lowlevel.checkpoint()
        while self.stop_reason is None:
            await self._changed.wait()
        return self.stop_reason

    def _is_busy(self) -> bool:
        self._stand_in.commits.collect()
        # A handler may still be at work on a message that was revoked, and handled again since.
        if self.handle.stop_reason is not None or self.handle.statistics().in_flight:
            return True
        endpoints = self._worker.endpoints
        read = (name for name, each in endpoints.items() if self._worker.types or each.forward_to)
        consumed = (self._queues[name].broker for name in read if endpoints[name].consume)
        return any(broker.entries or broker.delayed or broker.posted for broker in consumed)

    def _hear(self, event: object) -> None:
        self.events.append(event)
        if isinstance(event, MessageConsumed) and not event.target_path.endswith("-forwarder"):
            self.handled.append(event.message)
        if self._worker.events is not None:
            self._worker.events(event)

    def _note_sent(self, name: str, messages: list[Any]) -> None:
        self.sent += messages
        self._sent_to[name] += messages

    async def _keep_running(
        self,
        thresholds: LifecycleThresholds | None,
        lifespan: Lifespan | None,
        faults: Faults,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Stands in for the process manager, after a crash."""
        wait_for_sockets_of_this_task()
        first_start: trio.TaskStatus[None] | None = task_status
        reason = "the block was left"
        while not self._closing:
            async with open_plain_nursery() as nursery:
                process = SimulatedProcess(faults, nursery, self._changed.set)
                worker = copy.copy(self._worker)
                worker.lifespan, worker.events = lifespan, self._hear
                worker.connect = partial(self._connect, process)  # type: ignore[method-assign]
                started = _Started(partial(self._begin, first_start))
                reason = await worker.run(thresholds=thresholds, task_status=started)
                nursery.cancel_scope.cancel()
            if not process.crashed:
                break
            first_start = None
            await trio.sleep(_RESTART_SECONDS)
        self.stop_reason = reason
        self._changed.set()

    def _begin(self, task_status: trio.TaskStatus[None] | None, handle: WorkerHandle) -> None:
        self.handle = handle
        self._changed.set()
        if self._closing:
            self._close()
        if task_status is not None:
            task_status.started()

    def _close(self) -> None:
        self._closing = True
        self.handle.shutdown(reason="the block was left")

    @asynccontextmanager
    async def _connect(
        self, process: SimulatedProcess, name: str | None = None
    ) -> AsyncIterator[Transport]:
        queue = self._queues[name := choose_endpoint(self._queues, name)]
        on_sent = partial(self._note_sent, name)
        transport = FaultyTransport(
            process, queue.serializer, queue.broker, queue.max_message_size, on_sent,
            self._stand_in.table(name),
        )  # fmt: skip
        transport.state = queue.state
        try:
            yield transport
        finally:
            transport.close()

    @contextmanager
    def _redirecting(self, nursery: trio.Nursery) -> Iterator[None]:
        """The user's code may connect or use a producer, and must not reach a real broker."""
        own = vars(self._worker)
        before, stand_in = own.get("connect"), self._worker.stand_in
        self._worker.stand_in = self._stand_in
        own["connect"] = partial(
            self._connect, SimulatedProcess(NO_FAULTS, nursery, self._changed.set)
        )
        try:
            with self._stand_in.commits.watching():
                yield
        finally:
            self._worker.stand_in = stand_in
            own.pop("connect", None)
            if before is not None:
                own["connect"] = before

    def _explain(self, error: BaseException) -> None:
        """A handler's error is retried or parked, so the test would fail without showing why."""
        retried = (event.error for event in self.events if isinstance(event, MessageRetried))
        unexpected = (each for each in retried if not isinstance(root_cause(each), RetryAfter))
        tracebacks = [
            *((each.traceback or each.error).rstrip() for each in self.failed),
            *(
                "".join(traceback.format_exception(presentable(each))).rstrip()
                for each in unexpected
            ),
        ]
        for text in list(dict.fromkeys(tracebacks))[:_ERRORS_SHOWN]:
            error.add_note(f"A message failed in the worker:\n{text}")


@attrs.frozen
class _Started:
    """A `task_status` that calls a function."""

    started: Any


def _queue_for(worker: Worker, name: str) -> MemoryTransport:
    endpoint = worker.endpoints[name]
    size = parse_dsn(endpoint.dsn, endpoint.options).query.get("max_message_size", MAX_MESSAGE_SIZE)
    serializer = worker.serializer_for(name)
    queue = SeededTransport(serializer, MemoryBroker(), max_message_size=parse_size(size))
    if not endpoint.keeps_state:  # it must refuse what the real broker would
        queue.state = None
    return queue


def _decoded(queue: Transport, failed: FailedMessage) -> ParkedMessage:
    message = None
    with suppress(Exception):  # its error already says why
        message = read_body(
            queue.serializer.decode, failed.body or b"", failed.headers, queue.max_message_size
        )
    return ParkedMessage(**attrs.asdict(failed, recurse=False), message=message)


@asynccontextmanager
async def open_worker(
    worker: Worker,
    *,
    thresholds: LifecycleThresholds | None = None,
    lifespan: Lifespan | EllipsisType | None = ...,
    faults: Faults | None = None,
    now: datetime | None = None,
) -> AsyncIterator[WorkerUnderTest]:
    """Run `worker` unchanged for the length of the block, with a fresh queue for each endpoint.

    `lifespan` replaces its own; `None` leaves that out. If the block fails, the errors of the
    handlers are added as notes. A deadlock raises `DeadlockError`. In virtual time, schedules
    take the block to begin at `now`.
    """
    if isinstance(chance.get(), random.SystemRandom):
        chance.set(random.Random(0))  # a test must not depend on the luck of the jitter
    if now is not None:
        if now.utcoffset() is None:
            raise ConfigurationError("`now` must be a datetime with a time zone")
        virtual_epoch.set(now.timestamp() - trio.current_time())
    own_lifespan = worker.lifespan if lifespan is ... else lifespan
    with recording() as recorder:
        app = WorkerUnderTest(worker, recorder.timeline)
        try:
            with failing_on_deadlock(recorder), ExitStack() as until_stopped:
                async with open_plain_nursery() as nursery:
                    until_stopped.enter_context(app._redirecting(nursery))
                    await nursery.start(
                        app._keep_running, thresholds, own_lifespan, faults or NO_FAULTS
                    )
                    yield app
                    app._close()
        except BaseException as error:
            app._explain(error)
            raise
