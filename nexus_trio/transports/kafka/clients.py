"""The connections that need no group membership, each made when it is first needed."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn

from ..._util.errors import ConfigurationError, NexusError
from ...kafka._connections import keep_passwords_out_of_the_log
from ...messenger.errors import MessageError, TransportError
from .copies import free_prefetch
from .ledger import Ledger
from .lifetime import forget, start, stop
from .metadata import restore
from .records import Draft
from .settings import Settings

#: aiokafka retries most calls for ever, so each of ours has this long.
CALL_SECONDS = 10
SEND_SECONDS = 30
_SEND_CHUNK = 5000


@asynccontextmanager
async def talking_to(settings: Settings, seconds: float = CALL_SECONDS) -> AsyncIterator[None]:
    """Bound the block's time, and turn aiokafka's errors into ours."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except NexusError:
        raise
    except TimeoutError:
        raise TransportError(f"Kafka at {settings.brokers}: no answer in {seconds:g} s") from None
    except errors.MessageSizeTooLargeError:
        raise MessageError("the message is larger than the topic's max.message.bytes") from None
    except (errors.KafkaError, OSError) as error:
        raise TransportError(f"Kafka at {settings.brokers}: {error}") from error


def make(kind: Any, settings: Settings, **changes: Any) -> Any:
    keep_passwords_out_of_the_log()
    try:
        return kind(**settings.arguments_for(kind, **changes))
    except ValueError as error:
        raise ConfigurationError(f"kafka://: {error}") from None


class Clients:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admin = make(AIOKafkaAdminClient, settings)
        self._producer: Any = None
        self._reader: Any = None
        self._starting = asyncio.Lock()
        self._reading = asyncio.Lock()

    async def start(self) -> None:
        async with talking_to(self.settings):
            try:
                await self.admin.start()
            except errors.KafkaConnectionError:
                # aiokafka only logs why. One more try brings out a bad password or certificate.
                host, port, _ = collect_hosts(self.settings.brokers)[0]
                (await create_conn(host, port, **self.settings.arguments_for(create_conn))).close()
                await self.admin.start()

    async def stop(self) -> None:
        await asyncio.gather(*map(stop, filter(None, [self.admin, self._producer, self._reader])))

    async def partitions(self, topic: str) -> list[TopicPartition]:
        """A topic's partitions. Asking makes it, if the broker creates topics by itself."""
        for wait in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 0):
            [found] = await self.admin.describe_topics([topic])
            if found["partitions"]:
                return [TopicPartition(topic, each["partition"]) for each in found["partitions"]]
            problem = errors.for_code(found["error_code"])
            if problem is errors.TopicAuthorizationFailedError:
                raise problem(topic)
            await asyncio.sleep(wait)
        raise TransportError(f"Kafka at {self.settings.brokers} has no topic {topic}")

    async def ledgers(self, names: list[TopicPartition]) -> dict[TopicPartition, Ledger]:
        """What the group has committed, for those of the partitions where it has."""
        while True:
            try:
                committed = await self.admin.list_consumer_group_offsets(
                    self.settings.require_group(), partitions=names
                )
            except errors.KafkaError as error:
                # It raises NoError when the trouble is in one partition's answer.
                if not error.retriable and not isinstance(error, errors.NoError):
                    raise
                await asyncio.sleep(0.1)
            else:
                return {tp: restore(*at) for tp, at in committed.items() if at.offset >= 0}

    @asynccontextmanager
    async def reader(self) -> AsyncIterator[Any]:
        """A consumer in no group, for one caller at a time."""
        async with self._reading:
            if self._reader is None:
                changes = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
                self._reader = await start(make(AIOKafkaConsumer, self.settings, **changes))
            try:
                yield self._reader
            finally:
                for name in self._reader.assignment():
                    free_prefetch(self._reader, name)
                self._reader.unsubscribe()  # or it would go on fetching

    async def write(
        self, topic: str, drafts: Sequence[Draft], partition: int | None = None
    ) -> None:
        """Return once all in-sync replicas have every record."""
        for first in range(0, len(drafts), _SEND_CHUNK):
            async with talking_to(self.settings, SEND_SECONDS):
                await self._write(topic, drafts[first : first + _SEND_CHUNK], partition)

    async def _write(self, topic: str, drafts: Sequence[Draft], partition: int | None) -> None:
        async with self._starting:
            if self._producer is None:
                self._producer = await start(make(AIOKafkaProducer, self.settings))
        producer, began = self._producer, asyncio.get_running_loop().time()
        deliveries: list[asyncio.Future[Any]] = []
        try:
            for draft in drafts:
                deliveries.append(
                    await producer.send(
                        topic, draft.value, draft.key, partition, draft.timestamp_ms, draft.headers
                    )
                )
            for delivery in deliveries:
                if not delivery.done():
                    await asyncio.shield(delivery)
                delivery.result()
        except BaseException as error:
            for delivery in deliveries:
                delivery.add_done_callback(forget)
            # After a refusal its sequence numbers are off, and after a silence it holds records
            # that would arrive long after we said that they had not.
            silent = asyncio.get_running_loop().time() - began > SEND_SECONDS / 2
            if (silent or isinstance(error, errors.KafkaError)) and self._producer is producer:
                self._producer = None
                await stop(producer)
            raise
