"""Records from and for programs that use librdkafka."""

import json
import time
from unittest.mock import ANY

import pytest

from nexus_trio import (
    ConfigurationError,
    Endpoint,
    Envelope,
    Failure,
    MessageError,
    Tombstone,
    Worker,
)
from tests.support.brokers import PATIENCE, Note, notes, take

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


async def test_every_codec_and_odd_keys_and_headers_reach_the_handler(topic):
    topic.create()
    headers = [("null", None), ("binary", b"\xff\0")]
    for number, codec in enumerate(CODECS):
        producer = topic.producer(**{"compression.type": codec})
        body = json.dumps({"number": number, "text": "x" * 5000})  # or it is left uncompressed
        producer.produce(topic.topic, body, b"\xfe\0", headers=headers)
        assert not producer.flush(PATIENCE)
    producer.produce(topic.topic, None, b"\xfe\0")
    assert not producer.flush(PATIENCE)
    worker, seen = Worker(Endpoint(topic.dsn, options=topic.options())), []

    @worker.actor(Note, Tombstone)
    async def collect(ctx):
        async for message in ctx:
            seen.append(message)

    await worker.run(until_empty=True)
    assert seen == [*(Note(n, "x" * 5000) for n in range(5)), Tombstone(b"\xfe\0")]
    async with topic.open(group=f"{topic.group}2") as transport:
        [first] = await take(transport, 1)
    assert (first.key, first.headers) == (b"\xfe\0", dict(headers))


async def test_it_reads_ours_in_every_codec(topic):
    for codec in CODECS:
        async with topic.open(**{} if codec == "none" else {"compression_type": codec}) as ours:
            await ours.send(Note(1, codec * 999), key="k", headers={"é": "ü"})
    headers = {"type": b"Note", "é": "ü".encode(), "X-Nexus-Message-Id": ANY}
    assert [(json.loads(r.value()), r.key(), dict(r.headers())) for r in topic.read(5)] == [
        ({"number": 1, "text": codec * 999}, b"k", headers) for codec in CODECS
    ]


async def test_their_record_keeps_its_first_place_and_time_through_the_failed_topic(topic):
    topic.create()
    producer, sent_at = topic.producer(), int(time.time()) - 60
    headers = [("twice", b"1"), ("twice", b"2")]
    producer.produce(topic.topic, b'{"number": 1}', headers=headers, timestamp=sent_at * 1000)
    assert not producer.flush(PATIENCE)
    async with topic.open() as transport:
        for _ in range(3):
            [delivery] = await take(transport, 1)
            envelope = Envelope(None, delivery)
            assert (envelope.message_id, envelope.sent_at) == (f"{topic.topic}-0-0", sent_at)
            assert envelope.headers == {"twice": "2"}
            await transport.reject([Failure(delivery, "no")])
            await transport.requeue_failed(None)


async def test_keys_land_where_javas_partitioner_puts_them(topic):
    topic.create(partitions=7)
    keys = [b"", "é🦉".encode(), *(bytes(range(250 - n, 250)) for n in range(1, 60))]
    await topic.send(notes(len(keys)), key=lambda note: keys[note.number])
    producer = topic.producer(partitioner="murmur2_random")
    for key in keys:
        producer.produce(topic.topic, b"theirs", key)
    assert not producer.flush(PATIENCE)
    records = topic.read(2 * len(keys), partitions=7)
    ours = {r.key(): r.partition() for r in records if r.value() != b"theirs"}
    assert ours == {r.key(): r.partition() for r in records if r.value() == b"theirs"}
    assert (len(ours), len(set(ours.values()))) == (len(keys), 7)


async def test_what_kafka_cannot_take_is_refused_and_sending_goes_on(topic):
    async with topic.open() as transport:
        with pytest.raises(ConfigurationError, match="cannot delay"):
            await transport.send(Note(1), delay=1)
        with pytest.raises(MessageError, match="needs a key"):
            await transport.send(Tombstone(None))
        with pytest.raises(MessageError, match=r"max\.message\.bytes"):
            await transport.send(Note(1, "x" * 2_000_000))
        await transport.send(Note(2))
    assert [json.loads(record.value())["number"] for record in topic.read(1)] == [2]
