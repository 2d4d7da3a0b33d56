"""Holding a message for longer than the broker's `consumer_timeout`."""

import asyncio
import re
from unittest.mock import AsyncMock, Mock, patch

import pytest
import trio

from nexus_trio.transports.amqp import topology
from nexus_trio.transports.amqp.connection import Connection, RefusedError
from nexus_trio.transports.amqp.copier import Copier
from tests.support.brokers import QuorumRabbit, assert_counts, notes, numbers, take
from tests.support.fleet import Job
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, set_policy, with_arguments


async def test_old_deliveries_are_swapped_before_the_consumer_timeout(broker):
    async with broker.open(consumer_timeout=0.4) as transport:
        await transport.send_many(notes(250))
        held = await take(transport, 250)
        newest = max(delivery.receipt.tag for delivery in held)
        with trio.fail_after(30):
            while any(delivery.receipt.tag <= newest for delivery in held):
                await trio.sleep(0.02)
        assert not await transport.renew(held)
        assert not await transport.ack(held[1:])
    async with broker.open() as transport:
        await assert_counts(transport, ready=1)
        [again] = await take(transport, 1)
        assert (numbers([again]), again.suspect) == ([0], False)


@pytest.fixture
def punctual_broker(rabbitmq):
    """It looks for overdue deliveries once a minute, unless it is told otherwise."""
    rabbitmq.evaluate("application:set_env(rabbit, channel_tick_interval, 200)")
    yield
    rabbitmq.evaluate("application:set_env(rabbit, channel_tick_interval, 60000)")


@ON_BOTH
@pytest.mark.parametrize("source", ["argument", "policy"])
def test_a_handler_may_outlast_the_queues_consumer_timeout(broker, fleet, punctual_broker, source):
    """Before 4.3, a policy's value is learnt from the first time that it strikes."""
    is_old = broker.server.version < (4, 3)
    if source == "policy":
        dsn = broker.dsn
        set_policy(broker, '{"consumer-timeout": 2000}')
    elif is_old or isinstance(broker, QuorumRabbit):
        dsn = with_arguments(broker, x_consumer_timeout=2000)
    else:
        pytest.skip("from 4.3 on, a classic queue refuses this argument")
    fleet = fleet(dsn, work="await trio.sleep(4)")
    if source == "argument":  # after an earlier message, 4.3 may not enforce a policy's timeout
        fleet.call(_make_holding_queue)
    fleet.send(1)
    assert fleet.add("--until-empty").wait(40) == 0
    calls = 2 if is_old and source == "policy" else 1
    assert (fleet.progress(), len(fleet.handled)) == (1, calls)


async def _make_holding_queue(transport):
    """A new quorum queue is not used for most of the time that the test allows."""
    await transport.prepare()
    await transport.send(Job(-1))
    [delivery] = await take(transport, 1)
    await transport.record_attempts({delivery: 1})
    assert not await transport.ack([delivery])


@ON_QUORUM
@pytest.mark.parametrize(
    ("options", "named"), [({}, "1800000"), ({"consumer_timeout": 1e30}, "31536000000")]
)
async def test_from_4_3_on_a_worker_names_its_timeout(broker, monkeypatch, options, named):
    """An earlier broker ignores the argument, but lists it."""
    monkeypatch.setattr(Connection, "version", (4, 3))
    async with broker.open(**options) as transport:
        await transport.send_many(notes(1))
        [delivery] = await take(transport, 1)
        await transport.record_attempts({delivery: 1})
        listed = broker.server.control("list_consumers", "-p", "quorum", "queue_name", "arguments")
    timeouts = dict(re.findall(r"^(\S+)\s.*x-consumer-timeout\D+(\d+)", listed, re.MULTILINE))
    assert timeouts[broker.queue] == timeouts[f"{broker.queue}.held.worker.0"] == named


@pytest.mark.parametrize(
    ("refused", "takes"), [("x-stream-offset", True), ("x-consumer-timeout", False)]
)
def test_the_refusal_of_4_3_shows_whether_a_queue_takes_a_timeout(refused, takes):
    error = RefusedError()
    error.reason = f"PRECONDITION_FAILED - invalid arg '{refused}' for queue 'q' in vhost '/'"
    connection = Mock(version=(4, 3), request=AsyncMock(side_effect=error))
    assert asyncio.run(topology.takes_timeout(connection, "q")) is takes


@ON_QUORUM
async def test_a_message_that_times_out_in_an_alarm_is_recalled(
    broker, punctual_broker, memory_alarm
):
    """No stand-in can be made, so the broker takes the message back."""
    set_policy(broker, '{"consumer-timeout": 3000}')
    async with broker.open(consumer_timeout=3) as transport:
        await transport.send_many(notes(1))
        await transport.prepare()
        with memory_alarm(), trio.fail_after(20):
            [delivery] = await take(transport, 1)
            while not delivery.recalled:
                await trio.sleep(0.05)
        assert await transport.ack([delivery]) == [delivery]
        assert numbers(await take(transport, 1)) == [0]


@ON_QUORUM
async def test_a_cancel_recalls_a_message_that_is_near_its_timeout(broker, other_client):
    """On 4.3 that is how a timeout shows. Deleting the queue makes any release send a cancel."""
    async with broker.open() as transport:
        await transport.send_many(notes(1))
        [delivery] = await take(transport, 1)
        with patch.object(Copier, "refresh", AsyncMock()), trio.fail_after(20):
            delivery.receipt.since -= 1799
            other_client("queue_delete", broker.queue)
            while not delivery.recalled:
                await trio.sleep(0.05)
        assert "consumer_timeout" in delivery.receipt.consumer.connection.end_reason


@ON_QUORUM
async def test_a_classic_holding_queue_serves_a_quorum_queue(broker, other_client):
    """It stays when an application changes its queue's type, and takes no timeout."""
    classic = {"x-queue-type": "classic"}
    other_client("queue_declare", f"{broker.queue}.held.worker.0", durable=True, arguments=classic)
    async with broker.open() as doomed:
        await doomed.send_many(notes(1))
        [delivery] = await take(doomed, 1)
        await doomed.record_attempts({delivery: 3})
        await broker.die(doomed)
    async with broker.open() as transport:
        assert [delivery.attempts for delivery in await take(transport, 1)] == [3]
