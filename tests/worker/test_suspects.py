"""Messages that kill the process. A death expires the leases and voids all later settlements."""

import anyio
import pytest
import trio

from nexus_trio import Abilities, Endpoint, Outgoing, RetryPolicy, Worker
from nexus_trio.transports.memory import MemoryBroker, MemoryTransport
from nexus_trio.transports.memory.broker import Entry
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, left, parked, send, started


class Mortal:
    def __init__(
        self, killers=(), *, batch=False, names="a", max_retries=3, seconds=0, concurrency=8
    ):
        self.brokers = {name: MemoryBroker() for name in names}
        self.worker = Worker(
            {n: Endpoint("memory://", options={"broker": b}) for n, b in self.brokers.items()},
            retry=RetryPolicy(max_retries=max_retries),
        )
        self.done, self.running, self.crowds, self.deaths = set(), set(), [], 0
        self.times = []

        async def many(batch: list[Order]):
            ids = {order.id for order in batch}
            self.running |= ids
            self.crowds.append(len(self.running))
            try:
                await anyio.sleep(seconds)
                if ids.intersection(killers):
                    self.die()
                    await anyio.sleep_forever()
                self.done |= ids
                self.times.append(anyio.current_time())
            finally:
                self.running -= ids

        async def one(order: Order):
            await many([order])

        self.worker.handler(concurrency=concurrency)(many if batch else one)

    def expire_leases(self):
        for broker in self.brokers.values():
            for entry in list(broker.leased.values()):
                entry.suspect = True
                broker.hand_back(entry)

    def die(self):
        self.expire_leases()
        self.deaths += 1
        self.life.cancel()

    def make_suspects(self, count=10_000, crashes=1):
        for broker in self.brokers.values():
            for delivery in broker.take(count, 2**30, 0):
                broker.entries[delivery.id].crashes = crashes
        self.expire_leases()

    async def run_until_empty(self):
        for _ in range(40):
            with trio.CancelScope() as self.life:
                return await drain(self.worker)
        pytest.fail("it dies for ever")


@pytest.fixture
def writes(monkeypatch):
    calls, record = [], MemoryTransport.record_attempts

    async def spy(self, attempts):
        calls.append(len(attempts))
        await record(self, attempts)

    monkeypatch.setattr(MemoryTransport, "record_attempts", spy)
    return calls


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(("max_retries", "deaths"), [(0, 4), (3, 5), (8, 10)])
async def test_a_killer_is_parked_and_its_neighbours_are_not(
    autojump_clock, batch, max_retries, deaths
):
    mortal = Mortal([5], batch=batch, max_retries=max_retries, seconds=0.1)
    await send(mortal.worker, orders(40))
    await mortal.run_until_empty()
    [failed] = await parked(mortal.worker)
    assert (failed.id, failed.attempts) == ("6", max_retries + 1)
    assert "the process died" in failed.error
    assert mortal.done == set(range(40)) - {5}
    assert mortal.deaths == deaths


async def test_after_one_crash_everything_runs_at_full_concurrency(autojump_clock, writes, caplog):
    mortal = Mortal(seconds=1, concurrency=100)
    await send(mortal.worker, orders(1000))
    mortal.make_suspects()
    await mortal.run_until_empty()
    assert mortal.times[-1] == 10
    assert (sum(writes), len(writes) < 30) == (1000, True)
    assert not caplog.records


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(("crashes", "crowd"), [(2, 16), (3, 1), (4, 1)])
async def test_repeated_crashes_isolate_suspects_across_endpoints(
    autojump_clock, caplog, batch, crashes, crowd
):
    mortal = Mortal(batch=batch, names="ab", seconds=1, concurrency=50)
    await send(mortal.worker, orders(40), to="a")
    await send(mortal.worker, map(Order, range(40, 80)), to="b")
    mortal.make_suspects(crashes=crashes)
    await mortal.run_until_empty()
    assert (len(mortal.done), max(mortal.crowds)) == (80, crowd)
    assert "Isolating suspects" in caplog.text


async def test_other_messages_keep_running_beside_isolated_suspects(autojump_clock):
    mortal = Mortal(seconds=1, concurrency=100)
    await send(mortal.worker, orders(1090))
    mortal.make_suspects(100, crashes=3)
    await mortal.run_until_empty()
    assert sum(at <= 9 for at in mortal.times) == 900
    assert len(mortal.done) == 1090


@pytest.mark.parametrize("crashes", [1, 2, 3, 4])
async def test_a_suspect_does_not_make_the_rest_wait_for_a_long_job(autojump_clock, crashes):
    broker, ends = MemoryBroker(), {}
    worker = Worker(Endpoint("memory://", options={"broker": broker}))

    @worker.handler
    async def report(refund: Refund):
        await anyio.sleep(45)

    @worker.handler
    async def ship(order: Order):
        await anyio.sleep(0.1)
        ends[order.id] = anyio.current_time()

    async with started(worker) as handle:
        await handle.send(Refund(1))
        await anyio.sleep(1)
        broker.add(Outgoing(b'{"id": -1}', {"type": "Order"}))
        broker.entries[2].crashes = crashes
        await send(worker, orders(1000))
        await anyio.sleep(200)
    assert sum(at < 45 for at in ends.values()) >= 0.8 * 440
    assert len(ends) == 1001
    assert (ends[-1] > 45) == (crashes == 4)  # only its last run waits for that job


@pytest.mark.parametrize("max_retries", [0, 3])
async def test_four_killers_among_3000_are_parked_and_no_other_is(autojump_clock, max_retries):
    killers = [40, 41, 1500, 2990]
    mortal = Mortal(killers, max_retries=max_retries, seconds=1, concurrency=100)
    await send(mortal.worker, orders(3000))
    await mortal.run_until_empty()
    assert [int(each.id) - 1 for each in await parked(mortal.worker)] == killers
    assert mortal.done == set(range(3000)) - set(killers)


@pytest.mark.parametrize("max_retries", [0, 3])
async def test_a_broker_that_stores_no_crashes_counts_them_as_attempts(
    autojump_clock, monkeypatch, max_retries
):
    def store(entry, delivery, attempts):
        entry.attempts = attempts

    monkeypatch.setattr(MemoryTransport, "abilities", Abilities())
    monkeypatch.setattr(Entry, "store", store)
    mortal = Mortal([5], max_retries=max_retries, seconds=0.1)
    await send(mortal.worker, orders(40))
    await mortal.run_until_empty()
    assert [each.id for each in await parked(mortal.worker)] == ["6"]
    assert (len(mortal.done), mortal.deaths) == (39, max_retries + 2)


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("max_retries", [0, 1, 2, 3])
async def test_several_killers_among_many_suspects_park_nobody_else(
    autojump_clock, batch, max_retries
):
    killers = [150, 151, 290, 430, 449]
    mortal = Mortal(killers, batch=batch, max_retries=max_retries)
    await send(mortal.worker, orders(450), key=lambda order: order.id % 7 or None)
    mortal.make_suspects()
    await mortal.run_until_empty()
    assert [int(each.id) - 1 for each in await parked(mortal.worker)] == killers
    assert mortal.done == set(range(450)) - set(killers)


async def test_nothing_is_written_while_nothing_goes_wrong(autojump_clock, writes):
    mortal = Mortal()
    await send(mortal.worker, orders(100))
    await mortal.run_until_empty()
    assert (writes, await left(mortal.worker)) == ([], {})
