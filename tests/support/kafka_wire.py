"""Watching what aiokafka's connections send, and changing what they are answered."""

import asyncio
import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from confluent_kafka import Producer

from nexus_trio.kafka._repairs.topics import TopicRequest

from .brokers import PATIENCE
from .kafka_server import USER

PRODUCE, FETCH, METADATA, OFFSET_COMMIT, OFFSET_FETCH = 0, 1, 3, 8, 9
LOADING, NOT_COORDINATOR = 14, 16


class Wire:
    def __init__(self, monkeypatch):
        self.requests = []
        #: By API key, a function of the connection, the request and the answer, which it may edit.
        self.edits = {}
        #: Seconds for which each answer is held back.
        self.delay = 0
        send = AIOKafkaConnection.send

        def watched(connection, request, expect_response=True):
            self.requests.append(request)
            sent = send(connection, request, expect_response)

            async def answered():
                answer = await sent
                if self.delay:
                    await asyncio.sleep(self.delay)
                if edit := self.edits.get(request.API_KEY):
                    edit(connection, request, answer)
                return answer

            return answered()

        monkeypatch.setattr(AIOKafkaConnection, "send", watched)

    def count(self, key):
        return sum(key == request.API_KEY for request in self.requests)

    def asked_for_every_topic(self):
        return any(r.API_KEY == METADATA and r._topics is None for r in self.requests)

    def refuse_offsets(self, code, times):
        """As a coordinator answers while it loads or moves."""
        codes = [code] * times

        def edit(connection, request, answer):
            if codes:
                answer.topics, answer.error_code = [], codes.pop()

        self.edits[OFFSET_FETCH] = edit


def hide_topic_ids(monkeypatch):
    """Ask as we must ask a broker before 2.8, in a version whose answer has no ids."""
    monkeypatch.setattr(TopicRequest, "prepare", MetadataRequest.prepare)


def unsigned_token():
    parts = {"alg": "none"}, {"sub": USER, "exp": int(time.time()) + 600}
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
    return "".join(part.decode().rstrip("=") + "." for part in encoded)


#: For a topic that the broker compacts at once.
COMPACTED = {
    "cleanup.policy": "compact",
    "delete.retention.ms": "0",
    "min.cleanable.dirty.ratio": "0",
    "segment.ms": "100",
}


def write_an_empty_abort_marker(server, topic):
    """Of a producer that wrote nothing, compaction keeps the marker's batch, but not its record."""

    async def abort_nothing():
        options = {"bootstrap_servers": server.address, "transactional_id": topic}
        async with AIOKafkaProducer(**options) as producer:
            await producer.partitions_for(topic)
            await producer.begin_transaction()
            producer._txn_manager.maybe_add_partition_to_txn(TopicPartition(topic, 0))
            await producer.abort_transaction()

    _run_on_asyncio(abort_nothing())
    plain = Producer({"bootstrap.servers": server.address, "log_level": 0})
    deadline = time.monotonic() + PATIENCE
    while not _has_an_empty_marker(server.folder / "data" / f"{topic}-0"):
        assert time.monotonic() < deadline, "the topic was not compacted"
        plain.produce(topic, b'{"number": 0}', b"filler")  # it skips the newest segment
        plain.flush(PATIENCE)
        time.sleep(0.15)
    plain.produce(topic, b'{"number": 1}', b"last")
    plain.flush(PATIENCE)


def _has_an_empty_marker(folder):
    try:
        log = min(folder.glob("*.log")).read_bytes()
    except (FileNotFoundError, ValueError):  # it is being replaced
        return False
    while log:
        is_marker, count = log[22] & 0x20, int.from_bytes(log[57:61])
        if is_marker and not count:
            return True
        log = log[12 + int.from_bytes(log[8:12]) :]
    return False


class _Latin1(str):
    def encode(self, encoding):
        return super().encode("latin-1")


def write_odd_header_names(server, topic, compressed=False):
    """Three batches of two records. The last in the second has a name that is not UTF-8."""

    async def write():
        async with AIOKafkaProducer(bootstrap_servers=server.address) as producer:
            for first in range(0, 6, 2):
                batch = producer.create_batch()
                batch._builder = _DefaultRecordBatchBuilderPy(
                    2, int(compressed), 0, -1, -1, -1, 2**20
                )
                for number in (first, first + 1):
                    name = _Latin1("café" if number == 3 else "cafe")
                    value, headers = b'{"number": %d}' % number, [(name, b"x" * 100)]
                    batch.append(timestamp=None, key=None, value=value, headers=headers)
                await (await producer.send_batch(batch, topic, partition=0))

    _run_on_asyncio(write())


def _run_on_asyncio(coroutine):
    with ThreadPoolExecutor(1) as thread:  # this one may be running Trio
        thread.submit(asyncio.run, coroutine).result()
