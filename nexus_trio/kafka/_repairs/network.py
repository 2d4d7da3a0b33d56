"""A client's connections to the cluster, so that one silent broker holds up no other.

aiokafka asks one broker at a time, opens one connection at a time, and gives each the whole
request timeout. A shorter timeout would cut off slow links and rebalances. So here a question
goes to the next broker too if the first is slow, and a silent broker is given up as soon as the
cluster itself has given it up.
"""

import asyncio
import inspect
import logging
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from functools import partial
from typing import Any, TypeAlias

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.metadata import MetadataRequest

from .connection import Connection

log = logging.getLogger("aiokafka")

#: As a node's id, it means whichever broker answers first.
ANY_NODE = "any"
_HEAD_START_SECONDS = 0.5
#: After this silence, we ask the others whether a broker is still in the cluster.
_OVERDUE_SECONDS = 2
_WATCH_SECONDS = 1
_LOGIN_OPTIONS = [
    name
    for name in inspect.signature(AIOKafkaConnection).parameters
    if name.startswith(("client_id", "request_", "security_", "ssl_", "sasl_"))
]

#: A node's id, and which of the connections to it.
_Key: TypeAlias = tuple[int, int]
_Attempt: TypeAlias = Callable[[], Coroutine[Any, Any, Any]]


class NoBrokerAnswers(errors.NodeNotReadyError):  # type: ignore[misc]
    """Every broker was tried. The text has the first failure's cause."""


class Network(AIOKafkaClient):  # type: ignore[misc]
    #: Whether asking about a missing topic may have the broker make it.
    creates_topics = True
    #: aiokafka takes "no topics" to mean all of the cluster's, which only a pattern needs.
    wants_every_topic: Callable[[], bool]
    #: For a kind of request, what to call in place of `send`.
    detours: dict[type, Callable[[int, Any], Awaitable[Any]]]
    _opening: dict[_Key, tuple[asyncio.Task[Connection], float]]
    #: By node, when a connection to it last could not be made.
    _refused_at: dict[int, float]
    _watch_task: asyncio.Task[None] | None = None
    _sync_task: asyncio.Task[None] | None
    _last_metadata: tuple[Any, float] = (None, 0)

    @classmethod
    def take_over(cls, plain: Any) -> None:
        """aiokafka makes its parts itself, so we can only change their class afterwards."""
        plain.__class__ = cls
        plain.wants_every_topic = lambda: False
        plain.detours, plain._opening, plain._refused_at = {}, {}, {}

    async def bootstrap(self) -> None:
        """aiokafka only logs why it failed, so a bad password would look like a missing broker."""
        try:
            metadata = await _first_answer(self._bootstrap_attempts(MetadataRequest([])))
        except NoBrokerAnswers as error:
            raise errors.KafkaConnectionError(f"Unable to bootstrap: {error.args[0]}") from error
        self.cluster.update_metadata(metadata)
        if self._sync_task is None:
            self._sync_task = asyncio.create_task(self._md_synchronizer())
            self._watch_task = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._cancel_tasks()
        await super().close()

    def abort(self) -> None:
        """Cut every connection, without waiting for any broker."""
        self._cancel_tasks()
        for connection in list(self._conns.values()):
            connection.abort()

    def _cancel_tasks(self) -> None:
        for task in [self._watch_task, *(task for task, _ in self._opening.values())]:
            if task is not None:
                task.cancel()

    # Asking

    def get_random_node(self) -> str:
        return ANY_NODE

    async def send(self, node_id: Any, request: Any, *, group: int | None = None) -> Any:
        if node_id == ANY_NODE:
            nodes = self._nodes(lambda node: (node, ConnectionGroup.DEFAULT) not in self._conns)
            return await self._ask_any(nodes, request)
        if group is None and (detour := self.detours.get(type(request))):
            return await detour(node_id, request)
        return await super().send(node_id, request, group=group or ConnectionGroup.DEFAULT)

    async def refresh(self, distrusting: int) -> bool:
        """Update the metadata, from another broker than that one if there is one."""
        return await self._metadata_update(self.cluster, self._topics, distrusting)

    async def _metadata_update(
        self, cluster: Any, topics: Collection[str] | None, distrusting: int | None = None
    ) -> bool:
        every = topics is None or (not topics and self.wants_every_topic())
        request = MetadataRequest(None if every else list(topics or ()), self.creates_topics)
        try:
            metadata = await self._ask_any(self._nodes(lambda node: node == distrusting), request)
        except NoBrokerAnswers as error:
            log.error("Unable to update metadata: %s", error.args[0])
            metadata = None
        if usable := bool(metadata and metadata.brokers):
            cluster.update_metadata(metadata)
        # While a partition has no leader, aiokafka asks again without a pause.
        news = usable and (topics and set(topics), sorted(metadata.brokers))
        last, at = self._last_metadata
        if news == last and time.monotonic() - at < self._retry_backoff:
            await asyncio.sleep(self._retry_backoff)
        self._last_metadata = news, time.monotonic()
        return usable

    def _nodes(self, is_second_choice: Callable[[int], bool]) -> list[int]:
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        random.shuffle(nodes)
        slow = {node for node, _ in self._silent_for(_HEAD_START_SECONDS)}
        return sorted(nodes, key=lambda node: (node in slow, is_second_choice(node)))

    async def _ask_any(self, nodes: list[int], request: Any) -> Any:
        async def ask(node: int) -> Any:
            return await (await self._connection((node, ConnectionGroup.DEFAULT))).send(request)

        # The first addresses come last, in case every broker has moved.
        known = {(broker.host, broker.port) for broker in self.cluster.brokers()}
        attempts = [partial(ask, node) for node in nodes]
        return await _first_answer([*attempts, *self._bootstrap_attempts(request, known)])

    def _bootstrap_attempts(self, request: Any, but: Collection[object] = ()) -> list[_Attempt]:
        async def ask(host: str, port: int) -> Any:
            connection = await self._connect(host, port)
            try:
                return await connection.send(request)
            finally:
                connection.abort()

        return [partial(ask, host, port) for host, port, _ in self.hosts if (host, port) not in but]

    # Connecting

    async def _get_conn(self, node_id: int, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        try:
            return await self._connection((node_id, group))
        except errors.KafkaError as error:
            log.error("Unable to connect to node %s: %s", node_id, error)
            self.force_metadata_update()
            return None

    async def _connection(self, key: _Key) -> Connection:
        if key not in self._opening:
            connection: Connection | None = self._conns.get(key)
            if connection and connection.connected() and not connection.must_log_in_again:
                return connection
            # In a task of its own, since other callers may come to wait for it too.
            task = asyncio.create_task(self._open(key))
            self._opening[key] = task, time.monotonic()
            task.add_done_callback(lambda _: self._opening.pop(key))
            task.add_done_callback(forget)
        task, _ = self._opening[key]
        await asyncio.wait([task])
        if task.cancelled():
            raise errors.KafkaConnectionError(f"node {key[0]} does not answer")
        return task.result()

    async def _open(self, key: _Key) -> Connection:
        connection: Connection | None = self._conns.get(key)
        if connection and connection.connected():
            await _or_abort(connection, connection.log_in_again())
            return connection
        if (broker := self.cluster.broker_metadata(key[0])) is None:
            raise errors.StaleMetadata(f"node {key[0]} is not in the cluster")
        if connection:
            connection.abort()
        try:
            self._conns[key] = connection = await self._connect(broker.host, broker.port)
        except errors.KafkaError:
            self._refused_at[key[0]] = time.monotonic()
            raise
        self._refused_at.pop(key[0], None)
        return connection

    async def _connect(self, host: str, port: int) -> Connection:
        connection = Connection(
            host, port, on_close=self._on_connection_closed,
            max_idle_ms=self._connections_max_idle_ms,
            **{name: getattr(self, f"_{name}") for name in _LOGIN_OPTIONS},
        )  # fmt: skip
        await _or_abort(connection, connection.connect())
        return connection

    # Giving up

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if overdue := self._silent_for(_OVERDUE_SECONDS):
                self.force_metadata_update()
                # aiokafka's own timeout closes nothing if the caller gave up before it.
                lost = self._silent_for(self._request_timeout_ms / 1000 + _WATCH_SECONDS)
                for key in overdue:
                    if key in lost or self.cluster.broker_metadata(key[0]) is None:
                        self._cut(key)

    def _silent_for(self, seconds: float) -> set[_Key]:
        now = time.monotonic()
        opening = {key for key, (_, since) in self._opening.items() if now - since > seconds}
        return opening | {key for key, each in self._conns.items() if each.silence > seconds}

    def cannot_reach(self, node_id: int) -> bool:
        """Whether connecting to it has just failed, or hangs."""
        refused = time.monotonic() - self._refused_at.get(node_id, -math.inf) < _OVERDUE_SECONDS
        hanging = self._silent_for(_OVERDUE_SECONDS) & self._opening.keys()
        return refused or any(node == node_id for node, _ in hanging)

    def hang_up(self, key: _Key) -> None:
        """End a wait for an answer, which the connection's next request would queue behind."""
        if key in self._conns and key not in self._opening:
            self._conns[key].abort()

    def _cut(self, key: _Key) -> None:
        if key in self._opening:
            self._opening[key][0].cancel()  # which aborts its connection
        self.hang_up(key)


def network_of(client: Any) -> Network:
    """What holds the connections of a producer, consumer or admin client."""
    network: Network = getattr(client, "client", None) or client._client
    return network


def forget(done: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an error that no longer matters."""
    if not done.cancelled():
        done.exception()


async def _or_abort(connection: Connection, login: Awaitable[None]) -> None:
    try:
        await login
    except BaseException as error:
        connection.abort()
        if not isinstance(error, Exception):
            raise
        # Even a token provider's own error, which would end one of aiokafka's tasks for good.
        cause = "no answer" if isinstance(error, TimeoutError) else repr(error)
        raise errors.KafkaConnectionError(
            f"{connection.host}:{connection.port}: {cause}"
        ) from error


async def _first_answer(attempts: Iterable[_Attempt]) -> Any:
    """Begin each attempt when the one before it has failed, or has had its head start."""
    waiting = deque(attempts)
    running: set[asyncio.Task[Any]] = set()
    failures: list[BaseException] = []
    try:
        while waiting or running:
            if waiting:
                running.add(task := asyncio.create_task(waiting.popleft()()))
                task.add_done_callback(forget)
            done, running = await asyncio.wait(
                running,
                timeout=_HEAD_START_SECONDS if waiting else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for task in done:
                try:
                    return task.result()
                except errors.IncompatibleBrokerVersion:
                    raise
                except (errors.KafkaError, OSError) as error:
                    failures.append(error)
    finally:
        for task in running:
            task.cancel()
    cause = next((error for error in failures if error.args), None)
    raise NoBrokerAnswers(cause.args[-1] if cause else "no answer") from cause
