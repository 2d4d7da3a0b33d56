"""What the broker sends ahead: its bounds, its lease, and giving it to other workers."""

import tempfile
import time
from types import SimpleNamespace

import pytest
import trio

from nexus_trio import Outgoing, Worker, open_transport
from nexus_trio.transports.amqp import buffer, surplus
from tests.support.brokers import (
    PATIENCE,
    PLENTY,
    SERIALIZER,
    Note,
    assert_counts,
    notes,
    numbers,
    take,
)
from tests.support.workers import send, started, until
from tests.transports.amqp.helpers import ON_BOTH


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(surplus, "_SURPLUS_SECONDS", 0.1)


async def open_window(transport, size=500):
    """Leave the broker free to send `size` messages unasked."""
    await transport.send(Note(-1))
    await transport.ack(await take(transport, 1))
    active = transport.session.consumer.subscriptions.active
    with trio.fail_after(PATIENCE):  # on a quorum queue, it waits for a quiet moment
        while not any(each.prefetch == size for each in active.values()):
            assert not await transport.get(size, PLENTY)
            await trio.sleep(0.01)


async def fill_buffer(transport, count, **options):
    await open_window(transport)
    await transport.send_many(notes(count), **options)
    await until(lambda: len(transport.session.consumer.buffer) == count)


# Surplus


@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_an_idle_worker_gets_what_a_slow_one_prefetched_without_a_key(
    broker, impatient, kind
):
    queues = {broker.queue: {"arguments": {"x-queue-type": kind}}}
    async with broker.open(queues=queues) as slow, broker.open(queues=queues) as idle:
        await fill_buffer(slow, 200, key=lambda note: "a" if note.number % 2 else None)
        shared = await take(idle, 100)
        assert numbers(shared) == list(range(0, 200, 2))
        assert not any(delivery.suspect for delivery in shared)
        await idle.send(Note(200))  # the slow one has no credit left either
        assert numbers(await take(idle, 1)) == [200]
        assert numbers(await take(slow, 100)) == list(range(1, 200, 2))


async def test_the_surplus_goes_back_while_another_worker_is_busy_with_a_backlog(broker, impatient):
    async with broker.open() as slow, broker.open() as busy:
        await fill_buffer(slow, 200)
        await until(lambda: slow.session.consumer.paused)
        await slow.send_many(notes(5000))
        for _ in range(500):
            await busy.ack(await take(busy, 1))
            await trio.sleep(0.01)
            if not slow.session.consumer.unacked:
                break
        assert not slow.session.consumer.unacked


@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_a_slow_worker_that_is_alone_keeps_the_order(broker, impatient, kind):
    async with broker.open(queues={broker.queue: {"arguments": {"x-queue-type": kind}}}) as slow:
        await fill_buffer(slow, 20)
        consumer = slow.session.consumer
        await until(lambda: consumer.paused)
        assert not await slow._call(surplus.Surplus(consumer).find)
        await slow.send(Note(20))
        assert numbers(await take(slow, 21)) == list(range(21))


async def test_what_is_released_does_not_flow_back_unasked(broker, other_client):
    async with broker.open() as transport:
        await fill_buffer(transport, 100)
        assert not await transport.release(await take(transport, 100))
        await assert_counts(transport, ready=100)
        assert not transport.session.consumer.buffer
        with trio.fail_after(PATIENCE):
            await transport.wait(2 * PATIENCE)  # nothing would wake it
        assert len(await take(transport, 100)) == 100


# Waiting for news


@pytest.fixture
def no_idle_fetches(monkeypatch):
    monkeypatch.setattr("nexus_trio.transports.amqp.consumer._IDLE_SECONDS", 2 * PATIENCE)


@ON_BOTH
@pytest.mark.usefixtures("no_idle_fetches")
@pytest.mark.parametrize("news", ["a message", "a deleted queue", "a lost connection"])
async def test_an_idle_wait_outlasts_its_time_limit_and_ends_on_news(broker, other_client, news):
    async def wait():
        await transport.wait(0.001)
        woken.set()

    async def disconnect():
        transport.session.consumer.connection.end("the connection was lost")

    woken = trio.Event()
    async with broker.open() as transport:
        assert not await transport.get(10, PLENTY)
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait)
                await trio.sleep(0.2)
                assert not woken.is_set()
                if news == "a message":
                    await transport.send(Note(0))
                elif news == "a deleted queue":
                    other_client("queue_delete", broker.queue)
                else:
                    await transport._call(disconnect)


@pytest.mark.usefixtures("no_idle_fetches")
async def test_a_wait_keeps_its_time_limit_while_the_prefetch_is_used_up(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(2))
        await take(transport, 1)
        with trio.fail_after(PATIENCE):
            await transport.wait(0.001)
        assert numbers(await take(transport, 1)) == [1]


@pytest.mark.usefixtures("no_idle_fetches")
async def test_a_wait_keeps_its_time_limit_while_one_of_two_queues_is_paused(broker):
    dsn = f"{broker.dsn}?queues[{broker.queue}]=&queues[{broker.queue}b]="
    async with open_transport(dsn, SERIALIZER) as transport:
        assert not await transport.get(10, PLENTY)
        await transport._call(transport.session.consumer.pause, [broker.queue])
        with trio.fail_after(PATIENCE):
            await transport.wait(0.001)


@ON_BOTH
async def test_the_prefetch_of_a_burst_shrinks_while_the_worker_is_idle(broker):
    """Or the next messages would all come to this worker, however slow they are."""
    worker = Worker(broker.dsn)

    @worker.handler
    async def work(note: Note):
        pass

    def prefetch():
        subscriptions = handle.transports["default"].session.consumer.subscriptions
        return subscriptions.active.get(broker.queue, SimpleNamespace(prefetch=PLENTY)).prefetch

    await send(worker, notes(200))
    async with started(worker) as handle:
        await until(lambda: handle.statistics().processed == 200)
        await until(lambda: prefetch() <= 2, PATIENCE)


# Bytes


async def test_the_first_fetch_takes_one_message_to_learn_their_size(broker, other_client):
    async with broker.open() as transport:
        await transport.send_many(notes(50), headers={"padding": "x" * 60_000})
        await transport.get(1000, 200_000)
        assert other_client("queue_declare", broker.queue, passive=True).message_count == 49
        await transport.get(1000, 200_000)
        assert other_client("queue_declare", broker.queue, passive=True).message_count >= 45


@pytest.mark.parametrize("then", ["fetch", "close", "no disk"])
async def test_large_messages_after_small_ones_wait_in_a_file(broker, monkeypatch, caplog, then):
    monkeypatch.setattr(buffer, "MEMORY_BYTES", 200_000)
    if then == "no disk":
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    sent = [Outgoing(b"%d" % n * 20_000, {"padding": "x" * 60_000}, b"a") for n in range(40)]
    async with broker.open() as transport:
        await open_window(transport)
        await transport.publish(sent)
        waiting = transport.session.consumer.buffer
        await until(lambda: len(waiting) == 40)
        in_memory = sum(d.receipt.content.size + len(d.headers.get("padding", "")) for d in waiting)
        assert (in_memory < 500_000) == (then != "no disk")
        if then != "close":
            taken = await take(transport, 40)
    if then == "close":
        async with broker.open() as transport:
            taken = await take(transport, 40)
    assert [(d.body, d.headers["padding"], d.key, d.suspect) for d in taken] == [
        (each.body, each.headers["padding"], b"a", False) for each in sent
    ]
    assert caplog.text.count("stay in memory") == (then == "no disk")


# The lease


async def test_a_delivery_outlasts_a_freeze_of_a_lease_and_a_half(broker):
    async with broker.open(heartbeat=1) as transport:
        await transport.send(Note(1))
        held = await take(transport, 1)
        assert transport.lease == 1
        assert not await transport.renew(held)
        transport._bridge.call_now(time.sleep, 1.5)
        assert not await transport.ack(held)


@pytest.mark.parametrize("call", ["get", "renew", "get after the machine slept"])
async def test_nothing_is_given_or_renewed_on_a_connection_that_may_be_dead(
    broker, monkeypatch, call
):
    slept = call.endswith("slept")
    async with broker.open(heartbeat=60 if slept else 1, rpc_timeout=0.5) as transport:
        await fill_buffer(transport, 3)
        held = await take(transport, 1)
        consumer = transport.session.consumer
        prefetched = list(consumer.buffer)
        # As just after SIGCONT: time has passed, and the socket has not been read yet.
        transport._bridge.call_now(consumer.connection._writer.transport.pause_reading)
        if slept:
            clock = SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic)
            monkeypatch.setattr("nexus_trio.transports.amqp.subscriptions.time", clock)
        else:
            await trio.sleep(transport.lease / 2)
        if call != "renew":
            assert not set(await transport.get(10, PLENTY)) & set(prefetched)
        else:
            assert await transport.renew(held) == held
        assert all(delivery.recalled for delivery in held + prefetched)
