"""Messages that kill the process. A death expires the leases and voids all later settlements."""

import pytest
import trio

from nexus_trio import Endpoint, RetryPolicy, Worker
from nexus_trio.transports.memory import MemoryBroker, MemoryTransport
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send


class Mortal:
    def __init__(self, killers=(), *, batch=False, names="a", max_retries=3, seconds=0):
        self.brokers = {name: MemoryBroker() for name in names}
        self.worker = Worker(
            {n: Endpoint("memory://", options={"broker": b}) for n, b in self.brokers.items()},
            retry=RetryPolicy(max_retries=max_retries),
        )
        self.done, self.running, self.crowds, self.deaths = set(), set(), [], 0

        async def many(batch: list[Order]):
            ids = {order.id for order in batch}
            self.running |= ids
            self.crowds.append(len(self.running))
            try:
                await trio.sleep(seconds)
                if ids.intersection(killers):
                    self.die()
                    await trio.sleep_forever()
                self.done |= ids
            finally:
                self.running -= ids

        async def one(order: Order):
            await many([order])

        self.worker.handler(concurrency=8)(many if batch else one)

    def expire_leases(self):
        for broker in self.brokers.values():
            for entry in list(broker.leased.values()):
                entry.suspect = True
                broker.hand_back(entry)

    def die(self):
        self.expire_leases()
        self.deaths += 1
        self.life.cancel()

    def make_all_suspects(self):
        for broker in self.brokers.values():
            broker.take(10_000, 2**30, 0)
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
@pytest.mark.parametrize("max_retries", [0, 3])
async def test_a_killer_is_parked_and_its_neighbours_are_not(autojump_clock, batch, max_retries):
    mortal = Mortal([5], batch=batch, max_retries=max_retries, seconds=0.1)
    await send(mortal.worker, orders(40))
    await mortal.run_until_empty()
    [failed] = await parked(mortal.worker)
    assert (failed.id, failed.attempts) == ("6", max_retries + 1)
    assert "the process died" in failed.error
    assert mortal.done == set(range(40)) - {5}
    assert mortal.deaths == max_retries + 2  # the first has no known cause


@pytest.mark.parametrize("batch", [False, True])
async def test_suspects_run_alone_across_endpoints(autojump_clock, batch):
    mortal = Mortal(batch=batch, names="ab", seconds=1)
    await send(mortal.worker, orders(120), to="a")
    await send(mortal.worker, map(Order, range(120, 240)), to="b")
    mortal.make_all_suspects()
    await mortal.run_until_empty()
    assert mortal.crowds == [1] * 240


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("max_retries", [0, 1, 2, 3])
async def test_several_killers_among_many_suspects_park_nobody_else(
    autojump_clock, batch, max_retries
):
    killers = [150, 151, 290, 430, 449]
    mortal = Mortal(killers, batch=batch, max_retries=max_retries)
    await send(mortal.worker, orders(450), key=lambda order: order.id % 7 or None)
    mortal.make_all_suspects()
    await mortal.run_until_empty()
    assert [int(each.id) - 1 for each in await parked(mortal.worker)] == killers
    assert mortal.done == set(range(450)) - set(killers)


async def test_a_long_run_of_suspects_is_counted_in_blocks(autojump_clock, writes):
    mortal = Mortal()
    await send(mortal.worker, orders(1000))
    mortal.make_all_suspects()
    await mortal.run_until_empty()
    assert writes[:100] == [1] * 100
    assert sum(writes) == 1000
    assert len(writes) < 150


async def test_nothing_is_written_while_nothing_crashes(autojump_clock, writes):
    worker = Worker("memory://")

    @worker.handler(concurrency=4)
    async def ship(order: Order):
        raise OSError

    await send(worker, orders(10))
    await drain(worker)
    assert (writes, await left(worker)) == ([], {"failed": 10})
