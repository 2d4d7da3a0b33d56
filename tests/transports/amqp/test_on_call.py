"""A purge deletes only this queue's messages, and nothing looks at a message."""

import pytest

from nexus_trio import ConfigurationError, Failure, open_transport
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.transports.amqp.helpers import ON_BOTH, defer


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


async def test_what_would_deliver_a_message_is_refused(broker, other_client):
    async with broker.open() as operator:
        await operator.send(Note(0))
        assert await operator.oldest_age() is None
        for call in operator.peek, operator.statistics_by_type, lambda: operator.purge("Note"):
            with pytest.raises(ConfigurationError, match=r"without harm: .* delivery limit; \w+"):
                await call()
    assert not other_client("basic_get", broker.queue, no_ack=True).delivery.redelivered
