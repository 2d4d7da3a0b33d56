"""In a cluster, one of a worker's own queues can lose its majority while the others have theirs."""

from contextlib import contextmanager

from tests.support.brokers import Note, numbers, take
from tests.support.workers import until
from tests.transports.amqp.helpers import ON_QUORUM, defer, eventually

pytestmark = ON_QUORUM
IMPATIENT = {"rpc_timeout": 2, "confirm_timeout": 2}


@contextmanager
def silenced(broker, suffix):
    find = f"""[{{Process, _}}] = [amqqueue:get_pid(Q) || Q <- rabbit_amqqueue:list(),
        element(4, amqqueue:get_name(Q)) =:= <<"{broker.queue}.held.{suffix}">>]"""
    broker.server.evaluate(f"{find}, ok = sys:suspend(Process)")
    try:
        yield
    finally:
        broker.server.evaluate(f"{find}, ok = sys:resume(Process)")


async def test_work_goes_on_beside_a_silent_wait_queue_and_its_retry_comes_later(broker, caplog):
    async with broker.open() as first:
        await first.send(Note(0))
        await defer(first, await take(first, 1), 2)
    async with broker.open(**IMPATIENT) as transport:
        with silenced(broker, "wait.1s"):
            await transport.send(Note(1))
            [new] = await eventually(take, transport, 1)
            await until(lambda: f"'{broker.queue}.held.wait.1s' does not answer" in caplog.text)
            assert not await transport.ack([new])  # on the connection that took it
        [retry] = await eventually(take, transport, 1)
    assert (numbers([new, retry]), retry.suspect) == ([1, 0], False)


async def test_a_silent_holding_queue_is_not_claimed_twice(broker):
    async def take_and_record():
        await transport.send(Note(1))  # the broker keeps the last one while its channel hangs
        await transport.record_attempts(dict.fromkeys(taken := await take(transport, 1), 1))
        return taken

    async with broker.open(**IMPATIENT) as transport:
        await eventually(transport.prepare)
        with silenced(broker, "worker.0"):
            assert not await transport.ack(await eventually(take_and_record))


async def test_a_worker_leaves_its_holding_queue_when_that_falls_silent(broker):
    async with broker.open(**IMPATIENT) as transport:
        await transport.send(Note(1))
        [delivery] = await eventually(take, transport, 1)
        await eventually(transport.record_attempts, {delivery: 1})
        with silenced(broker, "worker.0"):
            await eventually(transport.record_attempts, {delivery: 2})
            assert not await transport.ack([delivery])
