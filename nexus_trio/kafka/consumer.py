"""aiokafka's consumer, on Trio."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from ssl import SSLContext
from typing import Any, Self, cast

import aiokafka

from .._util.logs import Logger
from ._callbacks import ListenerInTrio, TrioCaller
from ._client import Client
from ._prefetched import Partitions, PrefetchingConsumer, Record
from .abc import AbstractTokenProvider, ConsumerRebalanceListener
from .coordinator.assignors.abstract import AbstractPartitionAssignor
from .coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from .errors import ConsumerStoppedError, IllegalOperation, RecordTooLargeError
from .structs import ConsumerRecord, OffsetAndMetadata, OffsetAndTimestamp, TopicPartition

log = Logger("nexus_trio.kafka")

Offsets = Mapping[TopicPartition, int | tuple[int, str] | OffsetAndMetadata]

#: How many records one hop to the asyncio thread brings back.
_PREFETCH = 1000


class AIOKafkaConsumer(Client):
    """Reads records from Kafka. The arguments are those of `aiokafka.AIOKafkaConsumer`."""

    _closed_error = ConsumerStoppedError
    _native: PrefetchingConsumer

    def __init__(
        self,
        *topics: str,
        loop: None = None,
        bootstrap_servers: str | Sequence[str] = "localhost",
        client_id: str = "aiokafka-" + aiokafka.__version__,
        group_id: str | None = None,
        group_instance_id: str | None = None,
        key_deserializer: Callable[[Any], Any] | None = None,
        value_deserializer: Callable[[Any], Any] | None = None,
        fetch_max_wait_ms: int = 500,
        fetch_max_bytes: int = 52428800,
        fetch_min_bytes: int = 1,
        max_partition_fetch_bytes: int = 1048576,
        request_timeout_ms: int = 40000,
        retry_backoff_ms: int = 100,
        auto_offset_reset: str = "latest",
        enable_auto_commit: bool = True,
        auto_commit_interval_ms: int = 5000,
        check_crcs: bool = True,
        metadata_max_age_ms: int = 300000,
        partition_assignment_strategy: Sequence[type[AbstractPartitionAssignor]] = (
            RoundRobinPartitionAssignor,
        ),
        max_poll_interval_ms: int = 300000,
        rebalance_timeout_ms: int | None = None,
        session_timeout_ms: int = 10000,
        heartbeat_interval_ms: int = 3000,
        consumer_timeout_ms: int = 200,
        max_poll_records: int | None = None,
        ssl_context: SSLContext | None = None,
        security_protocol: str = "PLAINTEXT",
        api_version: str | None = None,
        exclude_internal_topics: bool = True,
        connections_max_idle_ms: int = 540000,
        isolation_level: str = "read_uncommitted",
        sasl_mechanism: str = "PLAIN",
        sasl_plain_password: str | None = None,
        sasl_plain_username: str | None = None,
        sasl_kerberos_service_name: str = "kafka",
        sasl_kerberos_domain_name: str | None = None,
        sasl_oauth_token_provider: AbstractTokenProvider | None = None,
        client_rack: str | None = None,
    ) -> None:
        arguments = {**locals(), "key_deserializer": None, "value_deserializer": None}
        super().__init__(PrefetchingConsumer, arguments, *topics)
        self._decode_key, self._decode_value = key_deserializer, value_deserializer
        self._max_poll_records = max_poll_records
        self._listeners = TrioCaller(self._bridge)

    async def stop(self) -> None:
        """Auto-commit, leave the group and disconnect, even if cancelled, in 10 s at most."""
        await self._stop()

    async def getone(self, *partitions: TopicPartition) -> ConsumerRecord[Any, Any]:
        """Wait for the next record. A cancelled call consumes none."""
        await self._pace()
        while True:
            self._check_fetch("getone", partitions)
            for records in self._take(partitions, 1).values():
                return records[0]
            await self._call(self._native.fill, partitions, None, _PREFETCH)

    async def getmany(
        self, *partitions: TopicPartition, timeout_ms: float = 0, max_records: int | None = None
    ) -> dict[TopicPartition, list[ConsumerRecord[Any, Any]]]:
        """Take what has arrived, waiting `timeout_ms` for a first record. Safe to cancel."""
        if max_records is not None and (not isinstance(max_records, int) or max_records < 1):
            raise ValueError("`max_records` must be a positive Integer")
        await self._pace()
        self._check_fetch("getmany", partitions)
        limit = max_records or self._max_poll_records
        deadline = time.monotonic() + timeout_ms / 1000
        while not (batches := self._take(partitions, limit)):
            try:
                filled = await self._call(
                    self._native.fill, partitions, deadline, limit and max(limit, _PREFETCH)
                )
            except ConsumerStoppedError:
                break
            if not filled or self._stopping:
                break
        return batches

    def __aiter__(self) -> Self:
        if self._stopping:
            raise ConsumerStoppedError()
        return self

    async def __anext__(self) -> ConsumerRecord[Any, Any]:
        while True:
            try:
                return await self.getone()
            except ConsumerStoppedError:
                raise StopAsyncIteration from None
            except RecordTooLargeError:
                log.exception("Skipped a record that is too large to fetch")

    def subscribe(
        self,
        topics: Collection[str] = (),
        pattern: str | None = None,
        listener: ConsumerRebalanceListener | None = None,
    ) -> None:
        """Replace the subscription. The listener's methods run in Trio."""
        if isinstance(listener, ConsumerRebalanceListener):
            listener = ListenerInTrio(self._listeners, listener)
        self._call_now(self._native.subscribe, topics, pattern, listener)

    async def position(self, partition: TopicPartition) -> int:
        """The offset of the next record that the partition will give."""
        return cast("int", await self._call(self._native.given_position, partition))

    def subscription(self) -> frozenset[str]:
        return cast("frozenset[str]", self._read(self._native.subscription))

    def assign(self, partitions: Collection[TopicPartition]) -> None:
        """Read these partitions, without the group's say."""
        self._call_now(self._native.assign, partitions)

    def assignment(self) -> frozenset[TopicPartition]:
        return cast("frozenset[TopicPartition]", self._read(self._native.assignment))

    def unsubscribe(self) -> None:
        self._call_now(self._native.unsubscribe)

    async def commit(self, offsets: Offsets | None = None) -> None:
        """Commit `offsets`, or else the position after the records given so far."""
        await self._call(self._native.commit, offsets)

    async def committed(self, partition: TopicPartition) -> int | None:
        return cast("int | None", await self._call(self._native.committed, partition))

    async def topics(self) -> set[str]:
        return cast("set[str]", await self._call(self._native.topics))

    def partitions_for_topic(self, topic: str) -> set[int] | None:
        return cast("set[int] | None", self._read(self._native.partitions_for_topic, topic))

    def highwater(self, partition: TopicPartition) -> int | None:
        return cast("int | None", self._read(self._native.highwater, partition))

    def last_stable_offset(self, partition: TopicPartition) -> int | None:
        return cast("int | None", self._read(self._native.last_stable_offset, partition))

    def last_poll_timestamp(self, partition: TopicPartition) -> int | None:
        return cast("int | None", self._read(self._native.last_poll_timestamp, partition))

    def seek(self, partition: TopicPartition, offset: int) -> None:
        """Make `offset` the partition's next record."""
        self._call_now(self._native.seek, partition, offset)

    async def seek_to_beginning(self, *partitions: TopicPartition) -> bool:
        return cast("bool", await self._call(self._native.seek_to_beginning, *partitions))

    async def seek_to_end(self, *partitions: TopicPartition) -> bool:
        return cast("bool", await self._call(self._native.seek_to_end, *partitions))

    async def seek_to_committed(
        self, *partitions: TopicPartition
    ) -> dict[TopicPartition, int | None]:
        return cast(
            "dict[TopicPartition, int | None]",
            await self._call(self._native.seek_to_committed, *partitions),
        )

    async def offsets_for_times(
        self, timestamps: dict[TopicPartition, int]
    ) -> dict[TopicPartition, OffsetAndTimestamp | None]:
        return cast(
            "dict[TopicPartition, OffsetAndTimestamp | None]",
            await self._call(self._native.offsets_for_times, timestamps),
        )

    async def beginning_offsets(
        self, partitions: Iterable[TopicPartition]
    ) -> dict[TopicPartition, int]:
        return cast(
            "dict[TopicPartition, int]",
            await self._call(self._native.beginning_offsets, partitions),
        )

    async def end_offsets(self, partitions: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        return cast(
            "dict[TopicPartition, int]", await self._call(self._native.end_offsets, partitions)
        )

    def pause(self, *partitions: TopicPartition) -> None:
        """Give no record of these partitions until `resume` or a rebalance."""
        self._call_now(self._native.pause, *partitions)

    def paused(self) -> set[TopicPartition]:
        return cast("set[TopicPartition]", self._read(self._native.paused))

    def resume(self, *partitions: TopicPartition) -> None:
        self._call_now(self._native.resume, *partitions)
        self._bridge.post(self._native.wake)

    def _check_fetch(self, method: str, partitions: Partitions) -> None:
        if self._listeners.tasks:
            self._refuse_listener(method)
        if self._stopping:
            raise ConsumerStoppedError()
        if partitions and not all(isinstance(tp, TopicPartition) for tp in partitions):
            raise TypeError("partitions must be TopicPartition instances")

    def _refuse_listener(self, method: str) -> None:
        if self._listeners.is_waiting_for_this_task():
            raise IllegalOperation(
                f"A rebalance listener cannot call {method}(): each would wait for the other"
            )

    def _take(self, wanted: Partitions, limit: int | None) -> dict[TopicPartition, list[Record]]:
        """Consume prefetched records. No checkpoint lies between this and the caller."""
        batches: dict[TopicPartition, list[Record]] = {}
        prefetched = self._native.poll()
        while prefetched and limit != 0 and (tp := prefetched.ready(wanted)) and tp not in batches:
            raw = records = prefetched.peek(tp, limit)
            if self._decode_key or self._decode_value:
                records = []
                try:
                    for record in raw:
                        records.append(self._decode(record))
                except Exception as error:
                    # The good records go out first. The bad one stays next in its partition.
                    if not records and not batches:
                        error.add_note(f"in the record at offset {record.offset} of {tp}")
                        self._call_now(self._native.put_back, tp)
                        raise
            if not records or not prefetched.give(tp, raw[0], len(records)):
                break
            batches[tp] = records
            limit = limit and limit - len(records)
        return batches

    def _decode(self, raw: Record) -> Record:
        key = self._decode_key(raw.key) if self._decode_key else raw.key
        value = self._decode_value(raw.value) if self._decode_value else raw.value
        return ConsumerRecord(
            raw.topic, raw.partition, raw.offset, raw.timestamp, raw.timestamp_type, key, value,
            raw.checksum, raw.serialized_key_size, raw.serialized_value_size, raw.headers,
        )  # fmt: skip

    async def _stop(self) -> None:
        self._refuse_listener("stop")
        await super()._stop()
