"""Sends that share round trips, and networks that are slow."""

import pytest
import trio
import trio.testing

from nexus_trio import MessageError, Outgoing, TransportError, open_transport
from nexus_trio.transports.redis.pace import Pace
from nexus_trio.transports.sends import SendQueue
from tests.support.brokers import PLENTY, SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.proxy import Proxy

MIB = 2**20


@pytest.fixture
def proxy(broker):
    with Proxy(broker.server.port) as proxy:
        yield proxy


def through(proxy, broker, **options):
    dsn = broker.dsn.replace(broker.server.address, proxy.address)
    return open_transport(dsn, SERIALIZER, options=options)


async def test_100_tasks_share_round_trips_and_each_keeps_its_order(broker, proxy):
    async def send_five(task):
        for number in range(5):
            await transport.send(Note(5 * task + number), delay=60 * (task == 0))

    async with through(proxy, broker) as transport:
        proxy.delay = 0.005
        async with trio.open_nursery() as nursery:
            for task in range(100):
                nursery.start_soon(send_five, task)
        assert proxy.turns < 50
        await assert_counts(transport, ready=495, delayed=5)
        taken = numbers(await take(transport, 495))
    assert sorted(taken, key=lambda number: number // 5) == list(range(5, 500))


async def test_no_ack_or_renewal_waits_for_a_send(broker, proxy):
    with Proxy(broker.server.port) as far:
        async with through(proxy, broker) as transport, trio.open_nursery() as nursery:
            await transport.prepare()
            broker.call("XADD", broker.stream, "*", "body", "1")
            held = await take(transport, 1)
            proxy.target, far.delay = far.port, 3600  # for the connections that sends open
            nursery.start_soon(transport.send, Note(2))
            await trio.testing.wait_all_tasks_blocked(0.05)
            with trio.fail_after(8):
                assert not await transport.renew(held)
                assert not await transport.ack(held)
            assert nursery.child_tasks
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize("fault", ["cannot be encoded", "is too large for the server"])
async def test_a_bad_message_fails_no_other_send(own_broker, fault):
    own_broker.call("CONFIG", "SET", "proto-max-bulk-len", MIB)
    headers = {"a": object()} if fault == "cannot be encoded" else {}

    async def send_bad():
        with pytest.raises(MessageError if headers else TransportError):
            await transport.publish([Outgoing(b"x" * MIB, headers)])

    async with own_broker.open() as transport:
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(transport.send, Note(number))
            nursery.start_soon(send_bad)
        await assert_counts(transport, ready=20)


async def test_cleanup_can_send_after_the_block_is_cancelled(broker):
    with trio.CancelScope() as outer:
        async with broker.open() as transport:
            outer.cancel()
            with trio.CancelScope(shield=True), trio.fail_after(30):
                await transport.send(Note(1))
    assert broker.call("XLEN", broker.stream) == 1
    with pytest.raises(trio.ClosedResourceError):
        await transport.send(Note(2))


class Wire:
    """Two connections for a `SendQueue`, whose trips end when the test says so."""

    def __init__(self, nursery):
        self.queue, self.trips, self._ends, self._nursery = SendQueue(9, MIB), [], [], nursery
        self.outcomes = {}
        for _ in range(2):
            nursery.start_soon(self.queue.serve, self._write)

    async def _write(self, runs):
        self.trips.append([message for _, messages in runs for message in messages])
        self._ends.append(end := trio.Event())
        await end.wait()

    async def start(self, message):
        async def send():
            with scope:
                try:
                    self.outcomes[message] = await self.queue.send([message], 0)
                except trio.ClosedResourceError as error:
                    self.outcomes[message] = error

        scope = trio.CancelScope()
        self._nursery.start_soon(send)
        await trio.testing.wait_all_tasks_blocked()
        return scope

    async def end(self, trip):
        self._ends[trip].set()
        await trio.testing.wait_all_tasks_blocked()


async def test_a_send_that_is_cancelled_before_its_trip_goes_nowhere(nursery):
    wire = Wire(nursery)
    *_, withdrawn, _ = [await wire.start(message) for message in (b"a", b"b", b"c", b"d")]
    withdrawn.cancel()
    await trio.testing.wait_all_tasks_blocked()
    await wire.end(0)
    await wire.end(2)
    assert (wire.trips, wire.outcomes) == ([[b"a"], [b"b"], [b"d"]], {b"a": None, b"d": None})


async def test_no_send_overtakes_one_that_was_cancelled_on_its_way(nursery):
    wire = Wire(nursery)
    (await wire.start(b"a")).cancel()
    await trio.testing.wait_all_tasks_blocked()
    await wire.start(b"b")
    assert wire.trips == [[b"a"]]
    await wire.end(0)
    assert wire.trips == [[b"a"], [b"b"]]


async def test_closing_fails_the_sends_that_wait(nursery):
    wire = Wire(nursery)
    for message in (b"a", b"b", b"c"):
        await wire.start(message)
    wire.queue.close()
    await trio.testing.wait_all_tasks_blocked()
    assert [type(each) for each in wire.outcomes.values()] == [trio.ClosedResourceError] * 3


# Slow networks


async def test_a_call_may_outlast_the_timeout_while_data_flows(broker, proxy):
    async with through(proxy, broker, read_timeout=1) as transport:
        proxy.bandwidth = 4 * MIB
        await transport.send(Note(0, "x" * 6 * MIB))
        assert numbers(await transport.get(1, PLENTY)) == [0]


async def test_after_a_slow_fetch_the_next_asks_for_less(broker, proxy):
    async with through(proxy, broker, redeliver_timeout=5) as transport:
        await transport.send_many(Note(note.number, "x" * 100_000) for note in notes(20))
        proxy.bandwidth = MIB
        await transport.ack(await take(transport, 10))
        assert 1 <= len(await transport.get(10, PLENTY)) <= 5


def test_the_size_of_a_fetch_follows_the_network():
    pace = Pace(lease=30)
    pace.note(8 * MIB, 24)
    assert pace.max_bytes == MIB
    pace.note(100, 0.05)  # an empty fetch
    assert pace.max_bytes == MIB
    pace.note(MIB, 0.5)
    assert pace.max_bytes == 6 * MIB
