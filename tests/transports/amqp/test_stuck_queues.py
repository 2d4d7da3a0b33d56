"""In a cluster, some of a worker's own queues can lose their majority while the others are well."""

from contextlib import contextmanager

import pytest

from nexus_trio import TransportError
from nexus_trio.transports.amqp.messages import Content, Publication
from nexus_trio.transports.amqp.pool import Use
from nexus_trio.transports.amqp.properties import Properties
from tests.support.brokers import Note, assert_counts, numbers, take
from tests.support.workers import until
from tests.transports.amqp.helpers import ON_QUORUM, defer, eventually

pytestmark = ON_QUORUM
IMPATIENT = {"rpc_timeout": 5, "confirm_timeout": 5}
HANGS = "sys:suspend(Name)", "sys:resume(Name)"
IS_DOWN = "ra:stop_server(quorum_queues, Id)", "ra:restart_server(quorum_queues, Id)"


@contextmanager
def stuck(broker, *suffixes, how=HANGS):
    def do(action):
        for suffix in suffixes:
            broker.server.evaluate(f"""[{{Name, _}} = Id] = [
                amqqueue:get_pid(Q) || Q <- rabbit_amqqueue:list(),
                element(4, amqqueue:get_name(Q)) =:= <<"{broker.queue}.held.{suffix}">>
            ], ok = {action}""")

    do(how[0])
    try:
        yield
    finally:
        do(how[1])


@pytest.mark.parametrize("how", [HANGS, IS_DOWN], ids=["hangs", "is down"])
async def test_stuck_wait_queues_cost_one_connection_and_no_retry(broker, caplog, how):
    async with broker.open() as first:
        await first.send(Note(0))
        await defer(first, await take(first, 1), 6)
    failures = []

    async def take_one():
        try:
            return await take(transport, 1)
        except TransportError as error:
            failures.append(error)
            raise

    async with broker.open(**IMPATIENT) as transport:
        with stuck(broker, "wait.20m", "wait.3m", "wait.5s", how=how):
            await eventually(transport.send, Note(1))
            [new] = await eventually(take_one)
            names = (f"{broker.queue}.held.wait.{stay}" for stay in ("20m", "3m", "5s"))
            report = f"these RabbitMQ queues do not answer: {', '.join(names)}\n"
            await until(lambda: report in caplog.text)
            assert not await transport.ack([new])
        [retry] = await eventually(take, transport, 1)
    assert (numbers([new, retry]), retry.suspect) == ([1, 0], False)
    assert len(failures) < 3


async def test_a_retry_goes_round_a_stuck_wait_queue(broker):
    async with broker.open(**IMPATIENT) as transport:
        await eventually(transport.send, Note(1))
        taken = await eventually(take, transport, 1)
        with stuck(broker, "wait.2h"):
            await eventually(defer, transport, taken, 86_400)
        await assert_counts(transport, delayed=2)  # with the one copy that was never confirmed


async def test_a_worker_claims_a_holding_queue_that_answers(broker):
    async def take_and_record():
        await transport.send(Note(1))  # the broker keeps the last one while its channel hangs
        await transport.record_attempts(dict.fromkeys(taken := await take(transport, 1), 1))
        return taken

    async with broker.open(**IMPATIENT) as transport:
        await eventually(transport.prepare)
        with stuck(broker, "worker.0"):
            assert not await transport.ack(await eventually(take_and_record))


async def test_a_worker_takes_turns_between_two_holding_queues_that_get_stuck(broker):
    async with broker.open(**IMPATIENT) as transport:
        await eventually(transport.send, Note(1))
        [delivery] = await eventually(take, transport, 1)
        await eventually(transport.record_attempts, {delivery: 1})
        with stuck(broker, "worker.0"):
            await eventually(transport.record_attempts, {delivery: 2})
        await until(lambda: f"{broker.queue}.held.worker.0" not in transport.session.consumer.stuck)
        with stuck(broker, "worker.1"):
            await eventually(transport.record_attempts, {delivery: 3})
            assert not await transport.ack([delivery])
        assert f"{broker.queue}.held.worker.2.lock" not in broker.server.queue_names()


async def test_a_probe_does_not_read_the_message_that_it_gets(broker):
    async def publish_what_aiormq_cannot_decode():
        properties = Properties({}, {b"when": b"T" + (2**62).to_bytes(8)})
        publisher = await transport.session.pool.get(Use.SENDS)
        await publisher.publish([Publication("", name, Content(properties.join(), b"?"))])

    name = f"{broker.queue}.held.wait.2h"
    async with broker.open() as transport:
        await transport.prepare()
        await transport._call(publish_what_aiormq_cannot_decode)
        await transport._call(transport.session._stuck._check, [name])
        assert name not in transport.session._stuck
        await assert_counts(transport, delayed=1)


@pytest.mark.usefixtures("own_server")
async def test_stuck_queues_are_found_with_few_channels(broker):
    broker.server.evaluate("ok = application:set_env(rabbit, channel_max, 3)")
    async with broker.open(**IMPATIENT) as transport:
        await eventually(transport.prepare)
        with stuck(broker, "wait.2h", how=IS_DOWN):
            await transport._call(transport.session._stuck.check_all)
        assert transport.session._stuck._names == {f"{broker.queue}.held.wait.2h"}
