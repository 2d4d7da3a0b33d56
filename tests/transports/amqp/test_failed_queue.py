"""Parking, and what a copy keeps of the original."""

import json
import struct

import pytest
import trio
from pamqp.commands import Basic
from pamqp.encode import short_string

from nexus_trio import Failure, TransportError
from nexus_trio.transports.amqp.properties import Properties
from tests.support.brokers import Note, assert_counts, numbers, take

# Messages parked in this format are in users' queues: it must stay readable.
FROZEN = (
    '{"version":1,"id":"3fa9c01b7e-12","error":"ValueError: no","traceback":"line 1",'
    '"attempts":4,"failed_at":1798700837.5}'
)


class Encoded:
    """Properties that pamqp itself would not write."""

    message_id = "set, or aiormq would add one"

    def __init__(self, properties):
        self.marshal = properties.join


def text(raw):
    return b"S" + len(raw).to_bytes(4) + raw


async def test_the_parked_format_is_read_and_written_as_frozen(broker, other_client):
    failed = f"{broker.queue}.failed"
    async with broker.open() as transport:
        await transport.prepare()
        headers = {b"type": text(b"Note"), b"X-Nexus-Failed": text(FROZEN.encode())}
        properties = Encoded(Properties({}, headers))
        other_client("basic_publish", b'{"number":1}', routing_key=failed, properties=properties)
        [old] = await transport.list_failed()
        assert (old.id, old.error, old.traceback, old.attempts, old.failed_at) == (
            "3fa9c01b7e-12", "ValueError: no", "line 1", 4, 1798700837.5,
        )  # fmt: skip
        await transport.requeue_failed([old.id])
        [again] = await take(transport, 1)
        assert old.message_id == again.message_id == old.id
        await transport.reject([Failure(again, "again")])
    headers = other_client("basic_get", failed, no_ack=True).header.properties.headers
    assert headers.keys() == {"type", "X-Nexus-Failed"}
    assert json.loads(headers["X-Nexus-Failed"]).keys() == json.loads(FROZEN).keys()


async def test_foreign_messages_are_listed_and_newer_ones_are_refused(broker, other_client):
    failed = f"{broker.queue}.failed"
    async with broker.open() as transport:
        await transport.prepare()
        other_client("basic_publish", b"?", routing_key=failed)
        [foreign] = await transport.list_failed()
        assert await transport.remove_failed([foreign.id]) == 1
        newer = Basic.Properties(headers={"X-Nexus-Failed": '{"version":2,"id":"1"}'})
        other_client("basic_publish", b"?", routing_key=failed, properties=newer)
        with pytest.raises(TransportError, match="newer nexus-trio"):
            await transport.remove_failed(None)
        await assert_counts(transport, failed=1)


async def test_a_second_reader_waits_for_the_first_and_misses_nothing(broker):
    async def read_a_page(task_status):
        async with first.open_failed() as store:
            await store.next_page()
            task_status.started()
            with pytest.raises(TransportError, match="another command is reading"):
                await hasty.list_failed()

    async with broker.open() as first, broker.open(rpc_timeout=1) as hasty, broker.open() as second:
        await first.send(Note(1))
        await first.reject([Failure((await take(first, 1))[0], "no")])
        async with trio.open_nursery() as nursery:
            await nursery.start(read_a_page)
            assert numbers(await second.list_failed()) == [1]


async def test_a_reader_can_be_cancelled_before_it_connects(broker):
    async with broker.open() as transport:
        with trio.CancelScope() as scope:
            scope.cancel()
            await transport.list_failed()
        assert scope.cancelled_caught


async def test_odd_properties_survive_every_kind_of_copy(broker, other_client):
    kept = {
        "correlation_id": b"\x02\xff\xfe",
        "timestamp": (2**62).to_bytes(8),
        "priority": b"\x09",
    }
    headers = {
        b"\xffname": text(b"a"),
        b"n" * 255: text(b"b"),
        b"binary": text(b"\xff\0"),
        b"bytes": b"x\0\0\0\x01\xfe",
        b"double": b"d" + struct.pack(">d", 0.1),
        b"nanoseconds": b"T" + (2**62).to_bytes(8),
    }
    sent = Properties({**kept, "user_id": b"\x05guest", "expiration": b"\x06900000"}, headers)
    async with broker.open() as transport:
        await transport.prepare()
        other_client("basic_publish", b"{}", routing_key=broker.queue, properties=Encoded(sent))
        [first] = await take(transport, 1)
        await transport.release([first])
        await transport.defer(await take(transport, 1))
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        await transport.reject([Failure(delivery, "no")])
        await transport.requeue_failed(None)
        [again] = await take(transport, 1)
    assert (again.headers["binary"], again.headers["double"]) == (b"\xff\0", 0.1)
    assert Properties.split(again.receipt.content.properties) == Properties(
        {**kept, "delivery_mode": b"\x02", "message_id": short_string(first.id)}, headers
    )
    assert (first.message_id, again.message_id, again.sent_at) == (None, first.id, None)


async def test_a_copy_does_not_go_to_the_originals_cc_again(broker, other_client):
    other = f"{broker.queue}cc"
    other_client("queue_declare", other, durable=True)
    async with broker.open() as transport:
        await transport.prepare()
        properties = Basic.Properties(headers={"CC": [other]})
        other_client("basic_publish", b"{}", routing_key=broker.queue, properties=properties)
        await transport.release(await take(transport, 1))
    assert other_client("queue_declare", other, passive=True).message_count == 1


async def test_a_message_that_once_expired_in_its_queue_survives_a_crash(broker, other_client):
    death = {"queue": broker.queue, "reason": "expired", "count": 1, "exchange": ""}
    async with broker.open() as doomed:
        await doomed.prepare()
        properties = Basic.Properties(headers={"x-death": [death]})
        other_client("basic_publish", b"{}", routing_key=broker.queue, properties=properties)
        await doomed.record_attempts({(await take(doomed, 1))[0]: 1})
        await broker.die(doomed)
    async with broker.open() as heir:
        await assert_counts(heir, ready=1)


async def test_the_original_stays_until_the_failed_queue_takes_its_copy(broker, other_client):
    failed = f"{broker.queue}.failed"
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    other_client("queue_declare", failed, durable=True, arguments=full)
    async with broker.open() as transport:
        await transport.send(Note(1))
        failures = [Failure(delivery, "no") for delivery in await take(transport, 1)]
        with pytest.raises(TransportError, match="refused"):
            await transport.reject(failures)
        other_client("queue_delete", failed)
        with pytest.raises(TransportError, match="no queue takes"):
            await transport.reject(failures)
        await assert_counts(transport, in_flight=1)
        assert not await transport.reject(failures)
        assert numbers(await transport.list_failed()) == [1]
        await assert_counts(transport, failed=1)
