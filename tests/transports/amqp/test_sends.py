"""Sends that overlap, sends during an alarm, and sends with a delay."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from nexus_trio import Failure, MessageError, TransportError, open_transport
from nexus_trio.transports.amqp import publisher
from nexus_trio.transports.amqp.delays import DelayQueues
from nexus_trio.transports.amqp.messages import Content
from nexus_trio.transports.amqp.properties import Properties
from nexus_trio.transports.amqp.settings import Settings
from nexus_trio.transports.dsn import Dsn
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.proxy import Proxy
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, eventually

YEAR = 365 * 86_400


@pytest.mark.parametrize("delay", [0, 0.2])
async def test_a_hundred_tasks_share_round_trips_and_each_keeps_its_order(broker, delay):
    async def send_five(task):
        for number in range(5):
            await transport.send(Note(number, str(task)), delay=delay)

    with Proxy(broker.server.port, delay=0.025) as proxy:
        dsn = broker.dsn.replace(broker.server.address, proxy.address)
        async with open_transport(dsn, SERIALIZER) as transport:
            before = proxy.turns
            async with trio.open_nursery() as nursery:
                for task in range(100):
                    nursery.start_soon(send_five, task)
            assert proxy.turns - before < 200  # 500 sends, and setting up
    async with broker.open() as transport:
        sent = [SERIALIZER.decode(d.body, d.headers) for d in await take(transport, 500)]
    for task in range(100):
        assert [note.number for note in sent if note.text == str(task)] == list(range(5))


@pytest.fixture
def small_messages_only(rabbitmq):
    setting = "persistent_term:put(max_message_size, {0}), application:set_env(rabbit, {1}, {0})"
    rabbitmq.evaluate(setting.format(100_000, "max_message_size"))
    yield
    rabbitmq.evaluate(setting.format(16 * 2**20, "max_message_size"))


async def test_a_bad_or_cancelled_send_harms_no_other(broker, small_messages_only):
    errors = {}

    async def send(number):
        note = Note(number, "x" * 200_000 * (number == 20))
        headers = {
            "for": "nobody" if number == 40 else "us",
            **({"CC": "a"} if number == 60 else {}),
        }
        with trio.move_on_after(0.001 if number == 80 else 60):
            try:
                await transport.send(note, headers=headers)
            except (TransportError, MessageError) as error:
                errors[number] = str(error)

    queues = {broker.queue: {"binding_arguments": {"for": "us"}}}
    async with broker.open(exchange={"type": "headers"}, queues=queues) as transport:
        async with trio.open_nursery() as nursery:
            for number in range(100):
                nursery.start_soon(send, number)
        assert errors.keys() == {20, 40, 60}
        assert "is larger than" in errors[20]
        assert "no queue takes" in errors[40]
        assert "reserves the header CC" in errors[60]
        taken = await take(transport, (await transport.statistics()).ready)
    assert sorted(n for n in numbers(taken) if n != 80) == [
        n for n in range(100) if n % 20 or not n
    ]


async def test_a_send_that_hangs_holds_up_no_settlement(broker):
    async with broker.open() as transport, trio.open_nursery() as nursery:
        await transport.send_many(notes(3))
        acked, parked, recorded = await take(transport, 3)
        connection = transport.session.sender._set_up_on.connection
        transport._bridge.call_now(connection._writer.transport.pause_reading)
        nursery.start_soon(transport.send, Note(3))
        with trio.fail_after(20):
            assert not await transport.renew([acked]) + await transport.ack([acked])
            assert not await transport.reject([Failure(parked, "no")])
            await transport.record_attempts({recorded: 1})
        assert nursery.child_tasks
        transport._bridge.call_now(connection._writer.transport.resume_reading)


async def test_after_a_silent_node_one_attempt_gives_up_early_on_its_confirm(broker, monkeypatch):
    """In a cluster, that channel may be stuck in a call to the silent node."""

    async def stop_hearing():
        connection = (await transport.session.sender._set_up()).connection
        connection._writer.transport.pause_reading()

    monkeypatch.setattr(publisher, "_FIRST_CONFIRM_SECONDS", 0.1)
    async with broker.open(heartbeat=1) as transport:
        for reason in "no heartbeat", "no answer in 0.1 s":
            await transport._call(stop_hearing)
            with pytest.raises(TransportError, match=reason):
                await transport.send(Note(0))
        await transport._call(stop_hearing)
        with trio.move_on_after(0.5) as patience:  # or a slow link could never carry a large one
            await transport.send(Note(0))
        assert patience.cancelled_caught


async def test_an_alarm_is_named_and_stops_only_what_must_publish(broker, memory_alarm):
    async with broker.open(confirm_timeout=0.5, heartbeat=1) as transport:
        await transport.send_many(notes(3))
        acked, *failing = await take(transport, 3)
        failures = [Failure(delivery, "no") for delivery in failing]
        with memory_alarm():
            for number in 3, 4:
                with pytest.raises(TransportError, match="low on memory"):
                    await transport.send(Note(number))
                with pytest.raises(TransportError, match="low on memory"):
                    await transport.reject(failures)
            await trio.sleep(6)  # longer than the broker may be silent
            assert not await transport.renew(failing) + await transport.ack([acked])
            await assert_counts(transport, in_flight=2)
        assert not await eventually(transport.reject, failures)
        # Only the send that met the alarm was on its way.
        assert numbers(await take(transport, 1)) == [3]
        await assert_counts(transport, in_flight=1, failed=2)


# Delays


@given(st.floats(0, 17 * YEAR))
def test_a_route_is_as_long_as_its_delay(delay):
    delays = DelayQueues(Settings.from_dsn(Dsn.parse("amqp://")))
    publication = delays.publication(Content(bytes(2), b""), delay)
    first, *rest = steps = publication.routing_key.split(".")
    stays = [0.25 if step == "last" else int(step[:-1]) for step in steps]
    first_stay = (
        int(Properties.split(publication.content.properties).fields["expiration"][1:]) / 1000
    )
    assert (publication.exchange, [first, *rest][-1]) == (f"delay_messages__{first}_delay", "last")
    assert stays[0] - 1 <= first_stay <= stays[0]
    assert first_stay + sum(stays[1:]) == pytest.approx(delay, rel=0, abs=0.002)


async def test_sends_that_are_due_at_one_moment_share_a_few_queues(broker):
    at = datetime.now(UTC) + timedelta(seconds=6)
    async with broker.open() as transport:
        for note in notes(200):
            await transport.send(note, at=at)
        with pytest.raises(MessageError, match="17 years"):
            await transport.send(Note(0), delay=18 * YEAR)
    queues = broker.server.queue_names()
    assert 1 <= sum(name.startswith(f"delay_{broker.queue}") for name in queues) <= 4
    async with broker.open() as other:
        first = await take(other, 1)
        assert datetime.now(UTC) >= at
        assert len(first + await take(other, 199)) == 200
    assert not any(name.startswith("x-") for name in first[0].headers)


@ON_QUORUM
async def test_delays_outlast_the_expiry_of_a_queue_and_leave_symfonys_alone(broker, other_client):
    """Symfony's delay queue expires 10 s after its delay, and a quorum one is not kept by use."""
    async with broker.open() as transport:
        began = time.monotonic()
        for number in range(4):
            await trio.sleep(max(0, began + 4 * number - time.monotonic()))
            await transport.send(Note(number), delay=4)
        symfonys = {"x-message-ttl": 4000, "x-expires": 14_000}
        name = f"delay_{broker.queue}__4000_delay"
        await assert_counts(transport, ready=4)
        assert not other_client(
            "queue_declare", name, durable=True, arguments=symfonys
        ).message_count


@ON_BOTH
async def test_any_process_counts_a_delayed_message(broker):
    async with broker.open() as sender:
        await sender.send(Note(1), delay=30)
    async with broker.open() as other:
        await assert_counts(other, delayed=1)


async def test_a_delayed_message_goes_by_its_routing_key_to_every_queue(broker):
    a, b = (f"{broker.queue}{side}" for side in "ab")
    exchange = {"type": "direct", "default_publish_routing_key": "eu"}
    queues = {name: {"binding_keys": ["eu"]} for name in (a, b)}
    async with broker.open(exchange=exchange, queues=queues) as transport:
        await transport.send(Note(1), delay=0.1)
        both = await take(transport, 2)
    assert {(d.receipt.queue, d.headers["amqp.routing_key"]) for d in both} == {
        (a, "eu"),
        (b, "eu"),
    }
