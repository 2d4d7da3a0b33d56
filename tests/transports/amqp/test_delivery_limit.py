"""A quorum queue drops a message that has come back too often. None of ours gets that far."""

import json
from contextlib import suppress

import pytest
import trio

from nexus_trio import ConfigurationError, Failure, TransportError, open_transport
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
from tests.support.fleet import Tally
from tests.support.proxy import Proxy
from tests.support.workers import until
from tests.transports.amqp.helpers import ON_QUORUM, eventually, set_policy, with_arguments

pytestmark = ON_QUORUM


async def test_messages_outlive_any_number_of_crashes_at_a_limit_of_one(broker):
    set_policy(broker, '{"delivery-limit": 1}')
    async with broker.open() as transport:
        await transport.send_many(notes(300))
    for count in 300, 1, 40, 300, 1, 300:
        async with broker.open() as doomed:
            with trio.fail_after(20):
                await take(doomed, count)
            await broker.die(doomed)
    async with broker.open() as heir:
        assert sorted(numbers(await take(heir, 300))) == list(range(300))


@pytest.mark.parametrize("limit", [0, 1])
async def test_a_limit_that_is_known_to_be_too_low_is_refused(broker, limit):
    async with open_transport(with_arguments(broker, x_delivery_limit=limit), SERIALIZER) as worker:
        await worker.send(Note(1))
        with pytest.raises(ConfigurationError, match=f"x-delivery-limit={limit}.*auto_setup=false"):
            await worker.get(1, PLENTY)
    async with broker.open(auto_setup=False) as worker:
        assert numbers(await take(worker, 1)) == [1]


def test_messages_that_each_kill_the_process_are_all_parked(broker, fleet):
    dsn, work = with_arguments(broker, x_delivery_limit=2), "job.number < 3 and os._exit(9)"
    fleet = fleet(dsn, keys=None, work=work, options="concurrency=10")
    fleet.send(10)
    crashes = 0
    while fleet.add("--until-empty").wait(60):
        crashes += 1
        assert crashes < 30, fleet.log
    parked = fleet.call(lambda transport: transport.list_failed())
    assert {json.loads(message.body)["number"] for message in parked} == {0, 1, 2}
    assert fleet.progress() == 7
    assert crashes > 3


async def test_a_policys_limit_does_not_reach_the_stand_ins_either(broker):
    set_policy(broker, '{"delivery-limit": 0}')
    async with broker.open() as doomed:
        await doomed.send(Note(1))
        await doomed.record_attempts({(await take(doomed, 1))[0]: 2})
        await broker.die(doomed)
    async with broker.open() as heir:
        [again] = await take(heir, 1)
    assert (numbers([again]), again.attempts) == ([1], 2)


async def test_restarts_during_an_alarm_lose_nothing(broker, memory_alarm):
    dsn = with_arguments(broker, x_delivery_limit=2)
    async with open_transport(dsn, SERIALIZER) as doomed:
        await doomed.send_many(notes(6))
        await take(doomed, 1)
        await broker.die(doomed)
    with memory_alarm():
        async with open_transport(dsn, SERIALIZER, options={"confirm_timeout": 0.5}) as worker:
            suspect, *healthy = await take(worker, 6)
            for _ in range(4):
                with pytest.raises(TransportError, match="low on memory"):
                    await worker.record_attempts({suspect: 0})
            assert not await worker.ack(healthy[:4])
            assert not suspect.recalled
        for _ in range(4):
            async with open_transport(dsn, SERIALIZER) as worker:
                await worker.prepare()
                with pytest.raises(TransportError, match=r"low on memory.*delivery limit"):
                    await worker.get(10, PLENTY)
    async with open_transport(dsn, SERIALIZER) as worker:
        assert set(numbers(await eventually(take, worker, 2))) == {0, 5}


@pytest.mark.parametrize("single", [False, True], ids=["competing", "single active"])
async def test_a_changing_prefetch_makes_no_suspects(broker, single):
    dsn = with_arguments(broker, x_single_active_consumer=single)
    async with open_transport(dsn, SERIALIZER) as transport:
        await transport.send_many(notes(15_000))
        seen, sizes = [], [2000, 30, 900, 5, 300]
        async with trio.open_nursery() as nursery:
            while len(seen) < 15_000:
                batch = await first_batch(transport, sizes[len(seen) // 1000 % 5], PLENTY)
                nursery.start_soon(transport.ack, batch)
                seen += batch
    assert sum(delivery.suspect for delivery in seen) == 0
    assert numbers(seen) == list(range(15_000))


def test_recycles_cost_no_delivery_and_repeat_nothing(broker, fleet):
    set_policy(broker, '{"delivery-limit": 0}')
    fleet = fleet(keys=None, work="await trio.sleep(job.number % 3 / 1000)",
                  options="concurrency=50")  # fmt: skip
    fleet.send(6000)
    for _ in range(3):
        assert fleet.add("--limit", "1500").wait(60) == 0
    assert fleet.add("--until-empty").wait(60) == 0
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)


async def test_scattered_acks_just_before_closing_are_not_dropped(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(3000))
        first, *rest = await take(transport, 3000)
        await transport._call(transport.session.consumer.pause)
        await transport.ack(rest)  # one by one, since an older one stays
        await transport.ack([first])
    async with broker.open() as transport:
        await assert_counts(transport)


async def test_a_full_queue_takes_a_message_back_without_a_delivery(broker):
    set_policy(broker, '{"delivery-limit": 0}')
    dsn = with_arguments(broker, x_max_length=1, x_overflow="reject-publish")
    async with open_transport(dsn, SERIALIZER) as transport:
        await transport.send(Note(0))
        held = await take(transport, 1)
        await transport._call(transport.session.consumer.pause)
        with suppress(TransportError):  # it takes a few more than its limit
            for number in range(1, 100):
                await transport.send(Note(number))
        assert number < 99
        assert not await transport.release(held)
        assert sorted(numbers(await take(transport, number))) == list(range(number))


async def test_a_slow_worker_saves_what_comes_back_while_it_is_not_fetching(broker):
    async with broker.open() as doomed, broker.open() as slow:
        await doomed.send_many(notes(2))
        await take(doomed, 2)
        assert not await slow.get(10, PLENTY)
        await broker.die(doomed)
        buffer = slow.session.consumer.buffer
        await until(lambda: len(buffer) == 2 and not any(d.receipt.subscription for d in buffer))
        assert all(delivery.suspect for delivery in await take(slow, 2))


async def test_no_message_is_left_with_a_cancelled_consumer(broker, other_client):
    """RabbitMQ 4.2 would not return those if the worker's node of a cluster died."""

    def consumers():
        return other_client("queue_declare", broker.queue, passive=True).consumer_count

    async with broker.open() as transport:
        await transport.send_many(notes(3000))
        held = [d for count in (1, 10, 100, 1000) for d in await take(transport, count)]
        assert consumers() <= 1  # a cancelled one is counted while it has messages
        await transport._call(transport.session.consumer.pause)
        await until(lambda: not consumers())
        assert not await transport.ack(held)


@pytest.mark.parametrize(
    ("paused", "then", "copies"), [(True, "fetch", 1), (True, "close", 1), (False, "fetch", 0)]
)
async def test_a_cancelled_consumers_messages_are_sent_again_if_its_node_may_have_died(
    broker, monkeypatch, paused, then, copies
):
    """This node lives on, so here the originals come back too."""
    monkeypatch.setattr("nexus_trio.transports.amqp.subscriptions._PAUSE_SECONDS", 3600)
    with Proxy(broker.server.port) as proxy:
        dsn = broker.dsn.replace(broker.server.address, proxy.address)
        async with open_transport(dsn, SERIALIZER) as worker:
            await worker.send_many(notes(20))
            held = await take(worker, 20)
            consumer = worker.session.consumer
            if paused:
                await worker._call(consumer.pause)
            proxy.cut()
            await until(lambda: all(delivery.recalled for delivery in held))
            await eventually(worker.prepare)
            expected = sorted([*range(20)] * (1 + copies * (consumer.connection.version < (4, 3))))
            if then == "fetch":
                assert sorted(numbers(await take(worker, len(expected)))) == expected
                await assert_counts(worker, in_flight=len(expected))
    async with broker.open() as heir:
        assert sorted(numbers(await take(heir, len(expected)))) == expected


async def test_a_connection_that_we_close_resends_nothing(broker):
    async with broker.open() as worker:
        await worker.send(Note(1))
        await take(worker, 1)
        await worker._call(worker.session.consumer.pause)
        await broker.lose_leases(worker)
        await assert_counts(worker, ready=1)


# The failed queue


@pytest.mark.parametrize("maker", ["someone else", "us"])
async def test_listing_parked_messages_again_and_again_keeps_them_in_order(
    broker, other_client, maker
):
    if maker == "us":
        set_policy(broker, '{"delivery-limit": 1}')
    else:
        limited = {"x-delivery-limit": 1}
        other_client("queue_declare", f"{broker.queue}.failed", durable=True, arguments=limited)
    async with broker.open() as transport:
        await transport.send_many(notes(5))
        await transport.reject([Failure(d, "no") for d in await take(transport, 5)])
        first = await transport.list_failed()
        for _ in range(3):
            assert await transport.list_failed([first[2].id]) != []
        assert await transport.remove_failed([first.pop(1).id]) == 1
        last = await transport.list_failed()
    assert [(m.id, m.body, m.headers, m.error, m.failed_at) for m in last] == [
        (m.id, m.body, m.headers, m.error, m.failed_at) for m in first
    ]


async def test_a_listing_that_ends_early_loses_nothing(broker, monkeypatch):
    monkeypatch.setattr("nexus_trio.transports.page.PAGE_MESSAGES", 2)
    set_policy(broker, '{"delivery-limit": 0}')
    async with broker.open() as transport:
        await transport.send_many(notes(5))
        await transport.reject([Failure(d, "no") for d in await take(transport, 5)])
        async with transport.open_failed() as store:
            assert numbers(await store.next_page()) == [0, 1]
        assert numbers(await transport.list_failed()) == list(range(5))
        with trio.CancelScope() as scope:
            async with transport.open_failed() as store:
                await store.next_page()
                scope.cancel()
        assert sorted(numbers(await transport.list_failed())) == list(range(5))


async def test_parked_messages_are_not_read_while_they_cannot_be_put_back(broker, memory_alarm):
    async with broker.open() as transport:
        await transport.send(Note(1))
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        with memory_alarm(), pytest.raises(TransportError, match="low on memory"):
            await transport.list_failed()
        assert numbers(await eventually(transport.list_failed)) == [1]
