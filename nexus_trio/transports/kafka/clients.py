"""Asking the cluster about topics and the group, which needs no membership."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager

from aiokafka import TopicPartition, errors

from ...kafka._repairs import Admin, Consumer, Topic, network_of, start, stop
from ...messenger.errors import TransportError
from .errors import CALL_SECONDS, NotAllowedError, NoTopicIdError, talking_to
from .ledger import Ledger
from .metadata import restore
from .records import Record
from .settings import Settings

#: The pauses in which a new topic, its id or a new leader should show.
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_FORBIDDEN = errors.TopicAuthorizationFailedError.errno
#: A gap of fewer offsets is quicker to read through.
WORTH_A_SEEK = 10_000
_SLICE_RECORDS, _FEW_RECORDS = 2000, 10
#: A broker sends the first batch of records whole, however large that is.
_FEW_BYTES = 4096


class Clients:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admin: Admin = settings.make(Admin)
        # The key of each is `read_ahead`.
        self._readers: dict[bool, Consumer] = {}
        self._reading = {True: asyncio.Lock(), False: asyncio.Lock()}

    async def start(self) -> None:
        async with talking_to(self.settings):
            await self.admin.start()

    async def stop(self) -> None:
        await asyncio.gather(*map(stop, [self.admin, *self._readers.values()]))

    async def find_topic(self, name: str, needs: str = "Describe") -> Topic | None:
        """`needs` is what to ask for if the user may not even see the topic."""
        async with talking_to(self.settings):
            topic = await self.admin.describe_topic(name)
        if topic.error == _FORBIDDEN:
            raise NotAllowedError(self.settings, f"{needs} on the topic {name}")
        if topic.error not in (0, errors.UnknownTopicOrPartitionError.errno):
            problem = errors.for_code(topic.error)
            if not problem.retriable:
                raise TransportError(f"Kafka at {self.settings.brokers}: {problem(name)}")
        return topic if topic.leaders else None

    async def topic(self, name: str, needs: str = "Describe") -> Topic:
        """Waits a moment for it. A broker that creates topics by itself makes the DSN's."""
        for pause in (*_PAUSES, 0):
            if topic := await self.find_topic(name, needs):
                return topic
            if name == self.settings.topic:
                async with talking_to(self.settings):
                    if (await self.admin.describe_topic(name, create=True)).error == _FORBIDDEN:
                        break
            await asyncio.sleep(pause)
        raise TransportError(f"Kafka at {self.settings.brokers} has no topic {name}")

    async def with_id(self, topic: Topic) -> Topic:
        """For whoever acts on a commit. It asks again, since one broker may lag behind the rest."""
        pauses = iter(_PAUSES)
        while topic.id is None and self.settings.require_topic_id:
            if (pause := next(pauses, None)) is None:
                raise NoTopicIdError(self.settings, topic.name)
            await asyncio.sleep(pause)
            topic = await self.topic(topic.name)
        return topic

    async def known_ranges(
        self, topic: Topic, names: Collection[TopicPartition]
    ) -> dict[TopicPartition, range]:
        """The offsets that can be read, for those of the partitions that have a leader now."""
        committed_only = self.settings.client["isolation_level"] == "read_committed"
        async with talking_to(self.settings):
            return await self.admin.offset_ranges(topic, names, committed_only)

    async def ranges(
        self, topic: Topic, names: Collection[TopicPartition]
    ) -> dict[TopicPartition, range]:
        """The same for all of them, after a moment's wait for any that is changing its leader."""
        deadline = time.monotonic() + CALL_SECONDS
        found = await self.known_ranges(topic, names)
        pauses = iter(_PAUSES)
        while missing := [name for name in names if name not in found]:
            if (pause := next(pauses, None)) is None or time.monotonic() > deadline:
                raise TransportError(f"Kafka at {self.settings.brokers}: {no_leader(missing)}")
            await asyncio.sleep(pause)
            found |= await self.known_ranges(await self.topic(topic.name), missing)
        return found

    async def ledgers(self, names: list[TopicPartition]) -> dict[TopicPartition, Ledger]:
        """What the group has committed, for those of the partitions where it has."""
        group = self.settings.require_group()
        async with talking_to(self.settings, needs=f"Describe on the group {group}"):
            committed = await self.admin.list_consumer_group_offsets(group, partitions=names)
        return {tp: restore(*at) for tp, at in committed.items() if at.offset >= 0}

    async def read(
        self, name: TopicPartition, begin: int, end: int, *, read_ahead: bool = True
    ) -> AsyncGenerator[Record, None]:
        """Without `read_ahead`, each fetch is as small as the broker can make it."""
        if begin >= end:
            return
        async with self._reader(read_ahead) as reader:
            reader.assign([name])
            reader.seek(name, begin)
            most = _SLICE_RECORDS if read_ahead else _FEW_RECORDS
            while begin < end:
                async with talking_to(self.settings, needs=f"Read on the topic {name.topic}"):
                    records: list[Record] = []
                    while not records and begin < end:
                        fetched = await reader.getmany(timeout_ms=100, max_records=most)
                        records, begin = fetched.get(name, []), await reader.position(name)
                for record in records:
                    if record.offset < end:
                        yield record
                await asyncio.sleep(0)  # `getmany` does not yield when it has records at hand

    @asynccontextmanager
    async def _reader(self, read_ahead: bool) -> AsyncIterator[Consumer]:
        """A consumer in no group, for one caller at a time."""
        async with self._reading[read_ahead]:
            if read_ahead not in self._readers:
                small = {} if read_ahead else {"max_partition_fetch_bytes": _FEW_BYTES}
                made = self.settings.make(
                    Consumer, auto_offset_reset="earliest", fetch_max_wait_ms=10, **small
                )
                network_of(made).creates_topics = False
                async with talking_to(self.settings):
                    self._readers[read_ahead] = await start(made)
            reader = self._readers[read_ahead]
            try:
                yield reader
            finally:
                for name in reader.assignment():
                    reader.free_prefetch(name)
                reader.unsubscribe()  # or it would go on fetching


def no_leader(names: Collection[TopicPartition]) -> str:
    """For partitions of one topic."""
    first, *others = sorted(names)
    rest = f" (nor have {len(others)} more)" if others else ""
    return f"partition {first.partition} of {first.topic} has no leader that answers{rest}"
