"""What tells a topic from a later one of the same name, whose offsets mean other messages."""

import zlib
from typing import NamedTuple, TypeAlias

from ...kafka._repairs import Topic
from .records import Record

#: In place of a checksum, for an offset whose record retention had deleted already.
EXPIRED = -1


class TopicId(NamedTuple):
    """Checksums of the ids of a cluster and of a topic in it."""

    cluster: int
    topic: int


class Witness(NamedTuple):
    """Where brokers tell no ids, what a partition held. Kafka drops records, and changes none."""

    partition: int
    #: A record that is known to be of the same topic as all the offsets before it.
    offset: int
    checksum: int
    #: The last record that was read, which retention deletes later. It may be of a new topic.
    last_offset: int
    last_checksum: int
    #: What a search for the time of the record at `offset` found. In one log, that can only move
    #: on, so this still tells something once compaction has dropped both records.
    first_offset: int = -1
    first_timestamp: int = 0


Origin: TypeAlias = TopicId | Witness | None


def id_of(topic: Topic) -> TopicId | None:
    if topic.id is None:
        return None
    return TopicId(zlib.crc32(topic.cluster_id.encode()), zlib.crc32(topic.id))


def has_another_id(origin: Origin, topic: Topic) -> bool:
    """In another cluster, it is a copy that a migration has made, with the offsets to match."""
    if not isinstance(origin, TopicId) or (now := id_of(topic)) is None:
        return False
    return origin.cluster == now.cluster and origin.topic != now.topic


def checksum_of(record: Record) -> int:
    checksum = zlib.crc32(str(record.timestamp).encode())
    for part in (record.key, record.value, *(value for _, value in record.headers)):
        checksum = zlib.crc32(part or b"", checksum)
    return checksum


def after_reading(origin: Origin, partition: int, record: Record) -> Origin:
    """The first record that is read becomes the witness, so that no commit is without one."""
    if origin is None:
        seen = record.offset, checksum_of(record)
        return Witness(partition, *seen, *seen)
    if isinstance(origin, Witness) and record.offset > origin.last_offset:
        return origin._replace(last_offset=record.offset, last_checksum=checksum_of(record))
    return origin


def from_numbers(numbers: tuple[int, ...] | None) -> Origin:
    """As a commit stores it."""
    for kind in (TopicId, Witness):
        if numbers and len(numbers) == len(kind._fields):
            return kind(*numbers)
    return None
