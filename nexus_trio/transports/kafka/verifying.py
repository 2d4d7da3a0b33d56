"""Asking the cluster whether a topic is still the one that some offsets count in.

A topic's id answers that with no request. A witness must be read again, and retention or compaction
may have dropped it. So only what cannot happen to one log counts as a sign of another: a different
record at an offset, an end that has moved back, or a search by time that finds an earlier offset.
"""

from contextlib import suppress

from aiokafka import TopicPartition

from ...kafka._repairs import Topic
from ...messenger.errors import TransportError
from .clients import Clients, no_leader
from .errors import NotAllowedError, talking_to
from .origin import EXPIRED, Origin, Witness, checksum_of, has_another_id, id_of
from .records import Record


async def verify(
    clients: Clients, topic: Topic, name: TopicPartition, known: Origin, end: int
) -> tuple[Origin, bool]:
    """The origin to keep for the offsets below `end`, and whether `known` is of another topic."""
    log = _Log(clients, topic, name)
    # The new witness is read first. If the old one holds after that, both are of one topic.
    origin = id_of(topic) or await log.next_witness(known, end) or known
    if await was_made_anew(clients, topic, known):
        return id_of(topic) or await log.witness_at(end - 1), True
    return origin, False


async def was_made_anew(clients: Clients, topic: Topic, origin: Origin) -> bool:
    if not isinstance(origin, Witness):
        return has_another_id(origin, topic)
    name = TopicPartition(topic.name, origin.partition)
    return name not in topic.leaders or await _Log(clients, topic, name).contradicts(origin)


class _Log:
    """One partition, as its leader has it now."""

    def __init__(self, clients: Clients, topic: Topic, name: TopicPartition) -> None:
        self._admin, self._settings = clients.admin, clients.settings
        self._topic, self._name = topic, name

    async def next_witness(self, known: Origin, end: int) -> Witness | None:
        """A later one than `known`, since retention deletes the oldest records first."""
        if not isinstance(known, Witness):
            return await self.witness_at(end - 1)
        offset = max(end - 1, known.last_offset)
        if offset == known.offset and known.first_offset >= 0:
            return None
        witness = await self.witness_at(offset)
        return witness if witness and witness.checksum != EXPIRED else None

    async def witness_at(self, offset: int) -> Witness | None:
        if offset < 0:
            return None
        if (record := await self._record(offset)) is not None:
            seen, first = (offset, checksum_of(record)), await self._first_since(record.timestamp)
            return Witness(self._name.partition, *seen, *seen, *first or ())
        if offset < (await self._offsets()).start:
            return Witness(self._name.partition, offset, EXPIRED, offset, EXPIRED)
        return None  # the record may yet show, as on a leader that has just taken over

    async def contradicts(self, witness: Witness) -> bool:
        with suppress(NotAllowedError):  # `stats` must work for a user who may not read the topic
            if (record := await self._record(witness.offset)) is not None:
                return checksum_of(record) != witness.checksum
            last = await self._record(witness.last_offset)
            if last is not None and checksum_of(last) != witness.last_checksum:
                return True
        if witness.last_offset >= (await self._offsets()).stop:
            await self._confirm_leader()
            return True
        found = await self._first_since(witness.first_timestamp)
        first = witness.first_offset, witness.first_timestamp
        return found is not None and found != first and found[0] <= witness.first_offset

    async def _record(self, offset: int) -> Record | None:
        async with talking_to(self._settings, needs=f"Read on the topic {self._topic.name}"):
            return await self._admin.record_at(self._topic, self._name, offset)

    async def _first_since(self, timestamp: int | None) -> tuple[int, int] | None:
        if timestamp is None or timestamp <= 0:  # the record has none
            return None
        async with talking_to(self._settings):
            return await self._admin.first_since(self._topic, self._name, timestamp)

    async def _offsets(self) -> range:
        async with talking_to(self._settings):
            found = await self._admin.offset_ranges(self._topic, [self._name], committed_only=False)
        if self._name not in found:
            raise self._no_leader()
        return found[self._name]

    async def _confirm_leader(self) -> None:
        async with talking_to(self._settings):
            if not await self._admin.confirm_leader(self._topic, self._name):
                raise self._no_leader()

    def _no_leader(self) -> TransportError:
        return TransportError(f"Kafka at {self._settings.brokers}: {no_leader([self._name])}")
