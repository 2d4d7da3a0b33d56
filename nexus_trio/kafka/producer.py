"""aiokafka's producer, on Trio."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Sequence
from ssl import SSLContext
from typing import Any, Self, cast

import trio
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.producer import _DEFAULT_PARTITIONER, _missing

from ._client import Client, log
from ._repairs import Producer
from ._send_queue import SendQueue
from .abc import AbstractTokenProvider
from .consumer import Offsets
from .delivery import Delivery
from .errors import IllegalOperation, KafkaError, KafkaTimeoutError, ProducerClosed
from .metrics import ProducerMetricsCollector
from .structs import RecordMetadata, TopicPartition

_ACKS_UNSET: Any = _missing
#: What a queued record takes besides its bytes, so that tiny records are bounded too.
_RECORD_OVERHEAD = 100


class AIOKafkaProducer(Client):
    """Writes records to Kafka. The arguments are those of `aiokafka.AIOKafkaProducer`."""

    _closed_error = ProducerClosed

    def __init__(
        self,
        *,
        loop: None = None,
        bootstrap_servers: str | Sequence[str] = "localhost",
        client_id: str | None = None,
        metadata_max_age_ms: int = 300000,
        request_timeout_ms: int = 40000,
        api_version: str | None = None,
        acks: int | str = _ACKS_UNSET,
        key_serializer: Callable[[Any], bytes | None] | None = None,
        value_serializer: Callable[[Any], bytes | None] | None = None,
        compression_type: str | None = None,
        max_batch_size: int = 16384,
        partitioner: Callable[[bytes | None, list[int], list[int]], int] = _DEFAULT_PARTITIONER,
        max_request_size: int = 1048576,
        linger_ms: int = 0,
        retry_backoff_ms: int = 100,
        security_protocol: str = "PLAINTEXT",
        ssl_context: SSLContext | None = None,
        connections_max_idle_ms: int = 540000,
        enable_idempotence: bool = False,
        transactional_id: str | None = None,
        transaction_timeout_ms: int = 60000,
        sasl_mechanism: str = "PLAIN",
        sasl_plain_password: str | None = None,
        sasl_plain_username: str | None = None,
        sasl_kerberos_service_name: str = "kafka",
        sasl_kerberos_domain_name: str | None = None,
        sasl_oauth_token_provider: AbstractTokenProvider | None = None,
        metrics_collector: ProducerMetricsCollector | None = None,
    ) -> None:
        if acks is _ACKS_UNSET:
            acks = "all"  # with aiokafka's 1, a leader that fails takes confirmed records with it
        super().__init__(Producer, locals())
        self._accumulator = self._native._message_accumulator
        self._transactions = self._native._txn_manager if transactional_id is not None else None
        # As in aiokafka, an idempotent producer's records never expire: that would leave a gap.
        self._lifetime = math.inf if self._native._txn_manager else self._timeout
        self._queues: dict[tuple[str, int], SendQueue] = {}
        self._queue_bytes = max(8 * max_batch_size, 2**17)
        self._committing = False
        self._aborting: asyncio.Task[None] | None = None

    async def stop(self) -> None:
        """Flush for up to `request_timeout_ms` and disconnect, even if cancelled."""
        await self._stop()

    async def send(
        self,
        topic: str,
        value: Any = None,
        key: Any = None,
        partition: int | None = None,
        timestamp_ms: int | None = None,
        headers: Sequence[tuple[str, bytes | None]] | None = None,
    ) -> Delivery:
        """Queue a record, waiting only if its partition's queue is full. If cancelled, none is."""
        if value is None and key is None:
            raise AssertionError("Need at least one: key or value")
        if timestamp_ms is not None and not -(2**63) <= (timestamp_ms := int(timestamp_ms)) < 2**63:
            raise OverflowError("timestamp_ms does not fit in 64 bits")
        await self._pace()
        if self._native.client.cluster.partitions_for_topic(topic) is None:
            await self.partitions_for(topic)
        self._check_open()
        headers = [_header(*header) for header in headers] if headers else []
        key, value = self._native._serialize(key, value, headers)
        key, value = _frozen(key), _frozen(value)
        partition = self._native._partition(topic, partition, None, None, key, value)
        queue = self._queue_for(topic, partition)
        if queue.size() >= self._queue_bytes:
            await self._wait_for_room(queue)
        size = _RECORD_OVERHEAD + len(key or b"") + len(value or b"")
        for name, content in headers:
            size += len(name) + len(content or b"")
        delivery = Delivery(self._bridge)
        deadline = time.monotonic() + self._lifetime
        queue.put((delivery, key, value, timestamp_ms, headers, size, deadline))
        return delivery

    async def send_and_wait(
        self,
        topic: str,
        value: Any = None,
        key: Any = None,
        partition: int | None = None,
        timestamp_ms: int | None = None,
        headers: Sequence[tuple[str, bytes | None]] | None = None,
    ) -> RecordMetadata:
        """Send a record and wait for the broker's answer."""
        return await (await self.send(topic, value, key, partition, timestamp_ms, headers))

    def create_batch(self) -> BatchBuilder:
        return cast("BatchBuilder", self._native.create_batch())

    async def send_batch(self, batch: BatchBuilder, topic: str, *, partition: int) -> Delivery:
        """Queue a batch, behind the records already sent to its partition."""
        self._check_open()
        return cast("Delivery", await self._call(self._send_batch, batch, topic, partition))

    async def flush(self) -> None:
        """Wait until every record sent so far is delivered or has failed."""
        if not self._bridge.closed:
            await self._call(self._after_queues, self._native.flush)

    async def partitions_for(self, topic: str) -> set[int]:
        return cast("set[int]", await self._call(self._native.partitions_for, topic))

    async def begin_transaction(self) -> None:
        await self._call(self._native.begin_transaction)

    async def commit_transaction(self) -> None:
        self._committing = True
        try:
            await self._call(self._after_queues, self._native.commit_transaction)
        finally:
            self._committing = False

    async def abort_transaction(self) -> None:
        """Abort, even if cancelled. The wait for the broker ends after `request_timeout_ms`."""
        with trio.CancelScope(shield=True):
            await self._call(self._abort)

    async def send_offsets_to_transaction(self, offsets: Offsets, group_id: str) -> None:
        await self._call(self._native.send_offsets_to_transaction, offsets, group_id)

    def transaction(self) -> "TransactionContext":
        """An `async with` block that commits, or aborts on an error or a cancellation."""
        return TransactionContext(self)

    def _check_open(self) -> None:
        if self._stopping:
            raise ProducerClosed()
        if self._accumulator._exception is not None:
            raise copy.copy(self._accumulator._exception)
        if self._transactions and (
            self._committing or self._aborting or not self._transactions.is_in_transaction()
        ):
            raise IllegalOperation("Can't send messages while not in transaction")

    def _queue_for(self, topic: str, partition: int) -> SendQueue:
        if (queue := self._queues.get((topic, partition))) is None:
            queue = SendQueue(self._bridge, self._accumulator, TopicPartition(topic, partition))
            # A new dict, because the asyncio loop may be walking the old one.
            self._queues = {**self._queues, (topic, partition): queue}
        return queue

    async def _wait_for_room(self, queue: SendQueue) -> None:
        deadline = time.monotonic() + self._timeout
        while queue.size() >= self._queue_bytes:
            if (left := deadline - time.monotonic()) <= 0:
                raise KafkaTimeoutError("The partition's queue stayed full")
            await self._call(lambda left: asyncio.wait([queue.emptied()], timeout=left), left)
            self._check_open()

    # On the asyncio loop

    async def _after_queues(self, action: Callable[[], Any]) -> None:
        for emptied in [queue.emptied() for queue in self._queues.values()]:
            await emptied
        await action()

    async def _send_batch(self, batch: BatchBuilder, topic: str, partition: int) -> Delivery:
        if queue := self._queues.get((topic, partition)):
            await queue.emptied()
        delivery = Delivery(self._bridge)
        delivery._accept(await self._native.send_batch(batch, topic, partition=partition))
        return delivery

    async def _abort(self) -> None:
        # A task of its own, so that it goes on if the broker is slower than we wait.
        task = asyncio.create_task(self._after_queues(self._native.abort_transaction))
        self._aborting = task
        task.add_done_callback(lambda _: setattr(self, "_aborting", None))
        await asyncio.wait([task], timeout=self._timeout)
        if not task.done():
            raise KafkaTimeoutError("The broker did not confirm the abort")
        task.result()

    async def _end_failed_transaction(self) -> None:
        """Abort, or see out a commit that is already on its way."""
        assert self._transactions is not None
        state = self._transactions.state.name
        if state in ("IN_TRANSACTION", "ABORTABLE_ERROR"):
            await self._abort()
        elif state == "COMMITTING_TRANSACTION":
            await asyncio.wait(
                [self._transactions.wait_for_transaction_end()], timeout=self._timeout
            )

    def _stop_seconds(self) -> float:
        return self._timeout

    async def _finish(self) -> None:
        await self._after_queues(self._native.stop)

    async def _stop_on_loop(self) -> None:
        try:
            await super()._stop_on_loop()
        finally:
            self._native._closed = True
            for queue in self._queues.values():
                queue.fail()
            self._accumulator.fail_all(ProducerClosed("stopped before the broker answered"))


class TransactionContext:
    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer

    async def __aenter__(self) -> Self:
        await self._producer.begin_transaction()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            await self._give_up()
            return
        try:
            await self._producer.commit_transaction()
        except BaseException:
            await self._give_up()
            raise

    async def _give_up(self) -> None:
        # The first error is the one to raise. The broker aborts what we cannot, in time.
        with trio.CancelScope(shield=True):
            try:
                await self._producer._call(self._producer._end_failed_transaction)
            except KafkaError as error:
                log.warning("Could not abort the transaction: %r", error)


def _frozen(data: Any) -> bytes | None:
    """A copy if it is mutable, since it is read later. A `TypeError` if it is not bytes."""
    return data if data is None or type(data) is bytes else bytes(memoryview(data))


def _header(name: str, value: bytes | None) -> tuple[str, bytes | None]:
    if not isinstance(name, str):
        raise TypeError(f"A header's name must be a str, not {type(name).__name__}")
    return name, _frozen(value)
