"""A purge deletes only this queue's messages, and nothing looks at a message."""

import re
import time

import pytest
from pamqp.commands import Basic

from nexus_trio import ConfigurationError, Failure, Outgoing, TransportError, open_transport
from nexus_trio.transports.amqp import purging
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.processes import Project
from tests.transports.amqp.helpers import ON_BOTH, ON_QUORUM, defer, with_arguments


@ON_BOTH
async def test_a_purge_deletes_what_is_ready_waiting_or_orphaned(broker, other_client):
    async with broker.open() as worker:
        await worker.send_many(notes(5))
        parked, retried = await take(worker, 2)
        await worker.reject([Failure(parked, "no")])
        await defer(worker, [retried], 600)
    other_client("basic_publish", b"{}", routing_key=f"{broker.queue}.held.worker.0")
    async with broker.open() as operator:
        await assert_counts(operator, ready=4, delayed=1, failed=1)
        assert await operator.purge() == 5
        await assert_counts(operator, failed=1)
        await operator.send(Note(9))
        assert numbers(await take(operator, 1)) == [9]


@ON_BOTH
async def test_a_purge_leaves_what_a_worker_holds(broker):
    async with broker.open() as worker, broker.open() as operator:
        await worker.send_many(notes(2))
        held = await take(worker, 2)
        await worker.record_attempts({held[0]: 1})  # so it is in a holding queue
        assert await operator.purge() == 0
        assert not await worker.release(held)
        assert sorted(numbers(await take(worker, 2))) == [0, 1]


async def test_other_queues_keep_their_messages_and_their_delays(broker, caplog):
    dsn = f"{broker.dsn}?queues[{broker.queue}]=&queues[{broker.queue}b]=&only_queues="
    async with (
        open_transport(f"{dsn}{broker.queue}", SERIALIZER) as ours,
        open_transport(f"{dsn}{broker.queue}b", SERIALIZER) as theirs,
    ):
        await ours.send(Note(0))
        await ours.send(Note(1), delay=30)
        await assert_counts(ours, ready=1, delayed=1)
        assert await ours.purge() == 1
        await assert_counts(theirs, ready=1, delayed=1)
    assert "1 message(s) that were sent with a delay stay" in caplog.text


@pytest.fixture
def after_each_step(monkeypatch):
    """A queue of over ten messages is purged ten at a time. Gives a list of what to do between."""
    actions, remove = [], purging.Purge._remove

    async def remove_and_act(self, tags):
        await remove(self, tags)
        if actions:
            await actions.pop(0)()

    monkeypatch.setattr(purging, "_SHORT_MESSAGES", 10)
    monkeypatch.setattr(purging, "_STEP_MESSAGES", 10)
    monkeypatch.setattr(purging.Purge, "_remove", remove_and_act)
    return actions


def sending(transport, count=3):
    """For the asyncio thread, on which a purge runs."""
    return lambda: transport.session.sender.send([Outgoing(b"new", {})] * count, 0)


async def test_a_long_classic_queue_is_purged_in_steps_that_touch_no_new_message(
    broker, after_each_step
):
    async with broker.open() as operator:
        await operator.send_many(notes(35))
        after_each_step += [sending(operator)] * 4
        assert await operator.purge() == 35
        await assert_counts(operator, ready=12)
        assert {(d.body, d.suspect) for d in await take(operator, 12)} == {(b"new", False)}


async def test_a_new_message_stays_though_the_queue_has_dropped_old_ones(broker, after_each_step):
    async with open_transport(with_arguments(broker, x_max_length=30), SERIALIZER) as operator:
        await operator.send_many(notes(30))
        after_each_step.append(sending(operator, 25))
        assert await operator.purge() == 15
        await assert_counts(operator, ready=25)


async def test_a_new_message_stays_though_it_is_urgent(broker, other_client, after_each_step):
    async def send_urgent():
        properties = Basic.Properties(priority=2, headers={"X-Nexus-Sent-At": str(time.time())})
        other_client("basic_publish", b"new", routing_key=broker.queue, properties=properties)

    async with open_transport(with_arguments(broker, x_max_priority=2), SERIALIZER) as operator:
        await operator.send_many(notes(35))
        after_each_step.append(send_urgent)
        assert await operator.purge() == 35
        await assert_counts(operator, ready=1)
        assert (await take(operator, 1))[0].body == b"new"


async def test_a_purge_in_steps_stops_for_a_worker(broker, after_each_step):
    async with broker.open() as operator, broker.open() as worker:
        await operator.send_many(notes(35))
        after_each_step.append(lambda: worker.session.get(1, 2**20))
        with pytest.raises(TransportError, match=r"at least 10 .* a worker began to consume"):
            await operator.purge()
        await assert_counts(operator, ready=24)


async def test_a_long_classic_queue_with_a_worker_is_refused_before_anything_is_removed(
    broker, other_client, after_each_step
):
    short, long = broker.queue, f"{broker.queue}b"
    dsn = f"{broker.dsn}?queues[{short}]=&queues[{long}]="
    async with open_transport(dsn, SERIALIZER) as operator:
        await operator.send_many(notes(3))
        for _ in range(20):
            other_client("basic_publish", b"{}", routing_key=long)
        async with open_transport(f"{dsn}&only_queues={long}", SERIALIZER) as worker:
            await defer(worker, await take(worker, 1), 600)
            await take(worker, 1)
            await assert_counts(operator, ready=24, delayed=1)
            with pytest.raises(ConfigurationError, match=r"21 messages.* stop the workers first"):
                await operator.purge()
            await assert_counts(operator, ready=24, delayed=1)
        assert await operator.purge() == 26


async def test_the_command_refuses_before_it_asks(broker, tmp_path):
    async with broker.open() as worker:
        await worker.publish([Outgoing(b"{}", {})] * (purging._SHORT_MESSAGES + 2))
        await take(worker, 1)
        with Project(tmp_path) as project:
            project.write("app.py", "from nexus_trio import *", f"worker = Worker({broker.dsn!r})")
            for options in [], ["--force"]:
                said = project.run("purge", "app:worker", *options, code=2).stderr
                assert re.search("stop the workers first.* `rabbitmqctl purge_queue`", said)
        await assert_counts(worker, ready=purging._SHORT_MESSAGES + 1, in_flight=1)


@ON_QUORUM
@pytest.mark.parametrize("held", [0, 1], ids=["alone", "beside a worker"])
async def test_a_quorum_queue_is_purged_with_no_delivery(broker, after_each_step, held):
    async with broker.open() as operator, broker.open() as worker:
        await operator.send_many(notes(35))
        await take(worker, held)
        after_each_step.append(pytest.fail)
        assert await operator.purge() == 35 - held


async def test_what_would_deliver_a_message_is_refused(broker, other_client):
    async with broker.open() as operator:
        await operator.send(Note(0))
        assert await operator.oldest_age() is None
        for call in operator.peek, operator.statistics_by_type, lambda: operator.purge("Note"):
            with pytest.raises(ConfigurationError, match=r"without harm: .* delivery limit; \w+"):
                await call()
    assert not other_client("basic_get", broker.queue, no_ack=True).delivery.redelivered
