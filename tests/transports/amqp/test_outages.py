"""Workers and brokers that die, freeze or lose their queue."""

import re
import signal
from contextlib import suppress

import aiormq
import pytest
import trio
from pamqp.commands import Basic

from nexus_trio import Failure, TransportError, open_transport
from nexus_trio.transports.amqp import quorum
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.fleet import Tally
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.workers import until
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, defer, eventually


@pytest.mark.usefixtures("own_server")
@ON_QUORUM
async def test_a_crash_of_the_broker_loses_no_wait_in_queues_that_were_just_made(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(40))
        await trio.sleep(quorum.SAVE_SECONDS)  # for the work queue
        taken = await take(transport, 40)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transport.record_attempts, dict.fromkeys(taken[:20], 1))
            nursery.start_soon(defer, transport, taken[20:], 3)
        broker.server.kill()
    broker.server.start()
    async with broker.open() as heir:
        seen = set()
        while len(seen) < 40:
            seen.update(numbers(await eventually(take, heir, 1)))
    assert seen == set(range(40))


@pytest.mark.usefixtures("own_server")
def test_killing_the_worker_and_the_broker_loses_nothing(broker, fleet):
    fleet = fleet(work="await trio.sleep(0.005)", options="concurrency=16")
    fleet.send(10_000)
    doomed = fleet.add()
    fleet.wait_for(300)
    fleet.kill(doomed)
    survivor = fleet.add()
    fleet.wait_working(survivor)
    broker.server.kill()
    try:
        assert fleet.progress() < 10_000
    finally:
        broker.server.start()
    fleet.wait_for(10_000)
    fleet.stop(survivor)
    assert fleet.tally().lost == 0
    assert fleet.statistics().failed == 0


@pytest.mark.usefixtures("own_server")
@ON_BOTH
def test_what_fell_due_while_the_broker_was_down_is_counted_and_comes_at_once(broker, fleet):
    fleet = fleet(keys=None)
    fleet.send(100)

    async def stop_the_broker_with_all_waiting(transport):
        taken = await take(transport, 100)
        await transport.record_attempts(dict.fromkeys(taken[:50], 1))
        await defer(transport, taken[50:51], 3)  # any new queues are old enough after this
        await defer(transport, taken[51:], 3)
        broker.server.stop()

    try:
        fleet.call(stop_the_broker_with_all_waiting)
    finally:
        broker.server.start()
    counts = fleet.statistics()
    assert counts.ready + counts.delayed == 100
    assert fleet.add("--until-empty").wait(30) == 0
    assert fleet.tally().lost == 0


def record_of(broker, queue):
    """As an Erlang expression."""
    name = f'rabbit_misc:r(<<"{broker.vhost.replace("%2f", "/")}">>, queue, <<"{queue}">>)'
    return f"element(2, rabbit_amqqueue:lookup({name}))"


def process_of(broker, queue):
    return f"amqqueue:get_pid({record_of(broker, queue)})"


def without_leader(broker, queue, seconds):
    """The broker then counts it as empty, as it does just after its start."""
    broker.server.evaluate(
        f"{{Name, _}} = {process_of(broker, queue)}, "
        f"spawn(fun() -> erlang:suspend_process(whereis(Name)), timer:sleep({seconds * 1000:.0f}) "
        "end), ok"
    )


async def test_a_delayed_message_is_counted_though_its_queue_is_still_starting(broker):
    async with broker.open() as sender:
        await sender.send(Note(1), delay=60)
    without_leader(broker, f"delay_{broker.queue}__32s_delay", 1.5)
    async with broker.open() as transport:
        assert (await transport.statistics()).delayed == 1


@ON_QUORUM
async def test_a_worker_counts_a_retry_though_its_queue_is_still_starting(broker):
    async with broker.open() as transport:
        await transport.send(Note(1))
        await defer(transport, await take(transport, 1), 60)
    async with broker.open() as transport:
        await transport.prepare()
        without_leader(broker, f"{broker.queue}.held.wait.30s", 4)
        assert not await transport.get(1, 1)
        assert (await transport.statistics()).delayed


@ON_QUORUM
async def test_a_worker_finds_a_stand_in_though_its_queue_is_still_starting(broker):
    async with broker.open() as doomed:
        await doomed.send(Note(1))
        await doomed.record_attempts({(await take(doomed, 1))[0]: 2})
        await until(lambda: len(doomed.session.own[broker.queue].holdings) > 1, 20)
        await broker.die(doomed)
    async with broker.open() as transport:
        await transport.prepare()
        without_leader(broker, f"{broker.queue}.held.worker.0", 4)
        assert [d.attempts for d in await transport.get(1, 1)] == [2]


@ON_QUORUM
async def test_a_holding_queue_is_not_shared_though_its_lock_and_its_count_are_lost(broker):
    """Both happen when one node of a cluster hangs just as another comes back."""
    holding = f"{broker.queue}.held.worker.0"
    async with broker.open(rpc_timeout=5) as owner, broker.open(rpc_timeout=5) as other:
        await owner.send_many(notes(10))
        first, *owners = await take(owner, 10)
        await owner.record_attempts({first: 1})
        await owner._call(owner.session.consumer.pause)
        await owner.send_many(notes(10))
        others = await take(other, 10)
        lock = record_of(broker, f"{holding}.lock")
        broker.server.evaluate(f'{{ok, 0}} = rabbit_amqqueue:delete({lock}, false, false, <<"">>)')
        without_leader(broker, holding, 2)
        await other.record_attempts(dict.fromkeys(others, 1))
        await owner.record_attempts(dict.fromkeys(owners, 1))
        assert not await owner.ack([first, *owners]) + await other.ack(others)
        await assert_counts(owner)


@ON_QUORUM
async def test_a_classic_wait_queue_that_is_down_holds_up_no_other_message(broker, other_client):
    """It is from the time when the work queue was a classic one too."""
    name, classic = f"{broker.queue}.held.wait.2h", {"x-queue-type": "classic"}
    other_client("queue_declare", name, durable=True, arguments=classic)
    broker.server.evaluate(f"ok = sys:terminate({process_of(broker, name)}, shutdown)")
    async with broker.open() as transport:
        await transport.send(Note(1))
        assert not await transport.ack(await take(transport, 1))


@ON_QUORUM
async def test_holding_queues_are_made_before_a_failed_node_can_prevent_it(broker):
    def holdings():
        pattern = rf"{broker.queue}.held.worker.\d+"
        return sum(bool(re.fullmatch(pattern, name)) for name in broker.server.queue_names())

    async with broker.open() as one, broker.open() as two:
        assert not await one.get(1, 1) + await two.get(1, 1)
        await until(lambda: holdings() == 5, 20)


async def test_a_message_that_an_earlier_call_is_just_parking_is_not_reported_lost(broker):
    with Proxy(broker.server.port) as proxy:
        dsn = broker.dsn.replace(broker.server.address, proxy.address)
        async with open_transport(dsn, SERIALIZER) as transport, trio.open_nursery() as nursery:
            await transport.send(Note(0))
            failures = [Failure((await take(transport, 1))[0], "no")]
            proxy.delay = 0.1
            nursery.start_soon(transport.reject, failures)
            await until(lambda: not transport.session.consumer.unacked, 20)
            assert not await transport.reject(failures)


async def test_a_silent_node_is_left_before_the_heartbeat_of_a_consumer_runs_out(broker):
    with Proxy(broker.server.port) as proxy:
        dsn = broker.dsn.replace(broker.server.address, proxy.address)
        options = {"heartbeat": 5, "rpc_timeout": 1}
        async with open_transport(dsn, SERIALIZER, options=options) as transport:
            await transport.send(Note(0))
            await transport.ack(await take(transport, 1))
            proxy.delay = 3600
            with pytest.raises(TransportError, match="no heartbeat in 5 s"):
                await transport.send(Note(1))
            reason = transport.session.consumer.connection.end_reason
            assert reason == "no answer in 1 s to Basic.Qos"


async def test_a_call_that_has_no_answer_is_named_with_its_subject(broker):
    with Proxy(broker.server.port) as proxy:
        dsn = broker.dsn.replace(broker.server.address, proxy.address)
        async with open_transport(dsn, SERIALIZER, options={"rpc_timeout": 1}) as transport:
            proxy.drops_answers = True
            named = f"no answer in 1 s to Exchange.Declare for '{broker.queue}'"
            with pytest.raises(TransportError, match=named):
                await transport.prepare()


async def test_a_retry_whose_queue_is_away_when_it_falls_due_is_still_counted(broker, other_client):
    """The broker's own dead-lettering would hide it for three minutes."""
    async with broker.open() as transport:
        await transport.send(Note(1))
        await defer(transport, await take(transport, 1), 3)
    other_client("queue_delete", broker.queue)
    await trio.sleep(4)
    async with broker.open() as transport:
        await assert_counts(transport, delayed=1)
        assert numbers(await take(transport, 1)) == [1]


async def test_a_worker_that_outlived_an_outage_suspects_only_later_redeliveries(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(2))
        await take(transport, 2)
        await broker.lose_leases(transport)
        await transport.send(Note(2))
        again = await take(transport, 3)
        assert [delivery.suspect for delivery in again] == [False] * 3
        connection = transport.session.consumer.connection
        transport._bridge.call_now(
            connection.send, [Basic.Reject(again[0].receipt.tag, requeue=True)]
        )
        assert (await take(transport, 1))[0].suspect


def test_a_limit_frees_what_was_prefetched_and_repeats_nothing(broker, fleet):
    fleet = fleet(keys=None)
    fleet.send(3000)
    assert fleet.add("--limit", "1000").wait(60) == 0
    assert fleet.statistics().ready == 2000

    async def suspects(transport):
        return sum(delivery.suspect for delivery in await take(transport, 2000))

    assert fleet.call(suspects) == 0
    assert fleet.add("--until-empty").wait(60) == 0
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)


def test_a_deleted_queue_is_set_up_again(broker, fleet, other_client):
    fleet = fleet()
    fleet.send(1)
    worker = fleet.add()
    fleet.wait_for(1)
    other_client("queue_delete", broker.queue)

    def consumed():
        with suppress(aiormq.ChannelNotFoundEntity):
            return other_client("queue_declare", broker.queue, passive=True).consumer_count

    wait_until(consumed, "the queue and its consumer")
    fleet.send(1)
    fleet.wait_for(2)
    fleet.stop(worker)


async def test_a_silent_broker_is_noticed_and_does_not_hold_up_closing(broker):
    async with broker.open(heartbeat=1) as watchful:
        await watchful.send_many(notes(2))
        [held] = await take(watchful, 1)
        try:
            async with broker.open() as leaving:
                await take(leaving, 1)
                broker.server.signal(signal.SIGSTOP)
            with trio.fail_after(60):
                await watchful.wait_recalled()
        finally:
            broker.server.signal(signal.SIGCONT)
        assert held.recalled
        assert await watchful.ack([held]) == [held]
        again = await eventually(take, watchful, 2)
        assert sorted(numbers(again)) == [0, 1]
        await eventually(watchful.send, Note(2))
        await assert_counts(watchful, ready=1, in_flight=2)
