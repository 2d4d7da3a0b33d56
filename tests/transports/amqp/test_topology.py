"""Exchanges, queues and prefetch, as the broker and other clients see them."""

import pytest

from nexus_trio import ConfigurationError, Failure, MessageError, TransportError, open_transport
from tests.support.brokers import (
    PLENTY,
    SERIALIZER,
    Note,
    assert_counts,
    first_batch,
    notes,
    numbers,
    take,
)
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, defer, with_arguments

QUORUM = {"arguments": {"x-queue-type": "quorum"}}


@pytest.mark.parametrize("name", ["App\\Message\\Order", "commandes (été) *"])
@ON_BOTH
async def test_a_name_may_hold_any_printable_character(broker, name):
    name += broker.queue
    async with open_transport(f"{broker.url}/{name}", SERIALIZER) as transport:
        await transport.send(Note(1), delay=0.01)
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        await defer(transport, [delivery], 0.1)
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        assert await transport.requeue_failed(None) == 1
        assert [d.receipt.queue for d in await take(transport, 1)] == [name]


async def test_a_queue_may_have_several_bindings_with_arguments(broker):
    place = f"queues[{broker.queue}][bindings]"
    query = f"exchange[type]=headers&{place}[0][arguments][to]=eu&{place}[1][arguments][to]=us"
    async with open_transport(f"{broker.dsn}?{query}", SERIALIZER) as transport:
        for region in "eu", "us":
            await transport.send(Note(1), headers={"to": region})
        with pytest.raises(TransportError, match="no queue takes"):
            await transport.send(Note(1), headers={"to": "asia"})
        await assert_counts(transport, ready=2)


async def test_a_stream_is_refused_whether_or_not_the_dsn_says_so(broker, other_client):
    with pytest.raises(ConfigurationError, match="a stream keeps no record"):
        async with open_transport(with_arguments(broker, x_queue_type="stream"), SERIALIZER):
            pass
    other_client("queue_declare", broker.queue, durable=True, arguments={"x-queue-type": "stream"})
    async with broker.open(auto_setup="no") as transport:
        with pytest.raises(ConfigurationError, match="is a stream"):
            await transport.prepare()
    other_client("queue_delete", broker.queue)


@ON_BOTH
async def test_our_own_queues_are_of_the_work_queues_type(broker):
    async with broker.open() as transport:
        await transport.prepare()
    vhost = broker.vhost.replace("%2f", "/")
    rows = broker.server.control("list_queues", "-p", vhost, "name", "type").splitlines()
    types = [row.split()[-1] for row in rows if row.startswith(broker.queue)]
    assert types == ["quorum" if vhost == "quorum" else "classic"] * 9


async def test_a_requeued_message_reaches_only_the_queue_that_failed_it(broker):
    a, b = f"{broker.queue}a", f"{broker.queue}b"
    async with broker.open(queues={a: {}, b: {}}, only_queues=[a]) as transport:
        await transport.send(Note(1))
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        await assert_counts(transport, failed=1)
        assert await transport.requeue_failed(None) == 1
        await assert_counts(transport, ready=1)
    async with broker.open(queues={a: {}, b: {}}) as transport:
        assert {d.receipt.queue for d in await take(transport, 2)} == {a, b}
        await assert_counts(transport, in_flight=2)


async def test_an_unroutable_message_is_an_error(broker):
    exchange = {"type": "direct", "default_publish_routing_key": "nowhere"}
    async with broker.open(exchange=exchange) as transport:
        with pytest.raises(TransportError, match=r"no queue takes.*'nowhere'"):
            await transport.send_many(notes(3))


async def test_a_full_queue_refuses_a_send_and_still_takes_back_its_own(broker):
    full = {"arguments": {"x-max-length": 1, "x-overflow": "reject-publish"}}
    async with broker.open(queues={broker.queue: full}) as transport:
        await transport.send(Note(0))
        await take(transport, 1)
        with pytest.raises(TransportError, match="refused"):
            await transport.send_many(notes(3))
    async with broker.open(queues={broker.queue: full}) as transport:
        await assert_counts(transport, ready=1, delayed=1)
        assert sorted(numbers(await take(transport, 2))) == [0, 0]


async def test_headers_that_amqp_cannot_carry_are_refused(broker):
    async with broker.open() as transport:
        with pytest.raises(MessageError, match="255"):
            await transport.send(Note(1), headers={"n" * 256: ""})
        with pytest.raises(MessageError, match="key and headers"):
            await transport.send(Note(1), key=b"\xff" * 60_000, headers={"a": "x" * 60_000})
        await assert_counts(transport)


async def test_without_auto_setup_a_missing_queue_is_named(broker):
    async with broker.open(auto_setup="false") as transport:
        with pytest.raises(TransportError, match="auto_setup is off"):
            await transport.prepare()
        with pytest.raises(TransportError, match="no exchange"):
            await transport.send(Note(1))


async def test_a_queue_with_other_arguments_is_named(broker, other_client):
    other_client("queue_declare", broker.queue, durable=True, arguments={"x-max-priority": 3})
    async with broker.open() as transport:
        with pytest.raises(TransportError, match="x-max-priority"):
            await transport.prepare()


async def test_a_quorum_queue_keeps_counts_and_parks(broker):
    async with broker.open(queues={broker.queue: QUORUM}) as doomed:
        await doomed.send_many(notes(50))
        first, *rest = await take(doomed, 1) + await take(doomed, 49)
        await doomed.record_attempts({first: 2})
        assert not await doomed.ack(rest)
        await broker.die(doomed)
    async with broker.open(queues={broker.queue: QUORUM}) as heir:
        [again] = await take(heir, 1)
        assert (numbers([again]), again.attempts, again.suspect) == ([0], 2, True)
        await heir.reject([Failure(again, "no")])
        await assert_counts(heir, failed=1)


async def test_the_prefetch_follows_what_is_asked_for(broker, other_client):
    def left():
        return other_client("queue_declare", broker.queue, passive=True).message_count

    async with broker.open() as transport:
        await transport.send_many(notes(200))
        await take(transport, 1)
        assert left() == 199
        await transport.ack(await take(transport, 50))
        assert left() >= 49
        await transport.ack(await first_batch(transport, 1, PLENTY))
        await transport.statistics()
        before = left()
        for _ in range(10):  # it has turned slow, and lives on its buffer
            await transport.ack(await take(transport, 1))
        assert left() == before


async def test_a_busy_queue_does_not_starve_one_that_was_deleted(broker, other_client):
    busy, quiet = f"{broker.queue}a", f"{broker.queue}b"
    async with broker.open(queues={busy: {}}) as producer:
        await producer.send_many(notes(500))
    async with broker.open(queues={busy: {}, quiet: {}}) as transport:
        await transport.ack(await take(transport, 1))
        other_client("queue_delete", quiet)
        other_client("queue_declare", quiet, durable=True)
        other_client("basic_publish", b"quiet", routing_key=quiet)
        for _ in range(100):
            await transport.statistics()  # by its end, the busy queue has refilled the buffer
            await transport.ack(taken := await take(transport, 1))
            if taken[0].body == b"quiet":
                break
        assert taken[0].body == b"quiet"


@ON_BOTH
async def test_a_name_that_is_not_ascii_works_up_to_its_limit_and_is_refused_past_it(broker):
    room = 120 - len(broker.queue) - len(broker.vhost.replace("%2f", "/"))
    name = broker.queue + "x" * (room % 2) + "é" * (room // 2)
    async with broker.open(queues={name: {}}) as transport:
        await transport.send(Note(1))
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        assert not await transport.ack([delivery])
    async with broker.open(queues={f"{name}x": {}}) as transport:
        with pytest.raises(ConfigurationError, match="may have 120 bytes together"):
            await transport.prepare()


@ON_QUORUM
async def test_the_numeric_arguments_of_4_3_can_be_given_in_a_dsn(broker):
    dsn = with_arguments(
        broker, x_consumer_disconnected_timeout=10000, x_delayed_retry_min=1, x_delayed_retry_max=2
    )
    async with open_transport(dsn, SERIALIZER) as transport:
        await transport.prepare()
    listed = broker.server.control("list_queues", "-p", "quorum", "name", "arguments")
    [line] = [line for line in listed.splitlines() if line.split()[0] == broker.queue]
    for name, value in ("disconnected-timeout", 10000), ("retry-min", 1), ("retry-max", 2):
        assert f'{name}",{value}}}' in line
