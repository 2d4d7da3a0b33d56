"""Endpoints that are consumed by name: the earlier, the higher."""

import random

import pytest
import trio

from nexus_trio import (
    Endpoint,
    JsonSerializer,
    LifecycleThresholds,
    MapMessageRouter,
    ReceiverActor,
    ReceiverGroup,
    RetryAfter,
    RetryPolicy,
    Route,
    TransportError,
    Worker,
    open_actor_system,
    open_transport,
)
from nexus_trio.transports.memory import MemoryBroker, MemoryTransport
from tests.support.messages import Order
from tests.support.workers import drain, left, send, started

NAMES = ["high", "mid", "low"]


class Shop:
    """An order's note names its endpoint."""

    def __init__(self, seconds=0.01, *, batch=False, **options):
        self.brokers = {name: MemoryBroker() for name in NAMES}
        self.worker = Worker(
            {n: Endpoint("memory://", options={"broker": b}) for n, b in self.brokers.items()},
            retry=RetryPolicy(jitter=0),
        )
        self.begun, self.done, self.check = [], [], lambda order: None
        self._progress = trio.lowlevel.ParkingLot()

        async def many(orders: list[Order]):
            self.begun += orders
            await trio.sleep(seconds)
            for order in orders:
                self.check(order)
            self.done += orders
            self._progress.unpark_all()

        async def one(order: Order):
            await many([order])

        self.worker.handler(**options)(many if batch else one)

    async def send(self, name, count, customer=None, **options):
        orders = [Order(id, customer, name) for id in range(count)]
        await send(self.worker, orders, to=name, **options)

    def running(self, **limits):
        return started(self.worker, names=NAMES, thresholds=LifecycleThresholds(**limits))

    def make_suspects(self, name):
        broker = self.brokers[name]
        broker.take(10_000, 2**30, 0)
        for entry in list(broker.leased.values()):
            entry.suspect = True
            broker.hand_back(entry)

    def notes(self, since=0):
        return [order.note for order in self.begun[since:]]

    async def wait_done(self, count, within=1000):
        with trio.fail_after(within):
            while len(self.done) < count:
                await self._progress.park()
        await trio.sleep(0.001)  # the next ones have begun


def break_calls(monkeypatch, broker, how):
    """While the returned list is not empty, every call to `broker` goes through `how`."""
    away, begin = [], MemoryTransport._begin

    async def maybe(self):
        if away and self.broker is broker:
            await how(away)
        await begin(self)

    monkeypatch.setattr(MemoryTransport, "_begin", maybe)
    return away


async def refuse(away):
    await trio.lowlevel.checkpoint()
    raise TransportError("the broker is away")


async def hang(away):
    while away:
        await trio.sleep(0.5)


@pytest.mark.parametrize("seconds", [0, 0.01, 1, 5])
@pytest.mark.parametrize("concurrency", [1, 4])
async def test_backlogs_are_worked_off_from_the_first_name_to_the_last(
    autojump_clock, seconds, concurrency
):
    shop = Shop(seconds, concurrency=concurrency)
    for name in NAMES:
        await shop.send(name, 30)
    await drain(shop.worker, names=["low", "high", "mid"])
    assert shop.notes() == ["low"] * 30 + ["high"] * 30 + ["mid"] * 30


async def test_without_names_no_endpoint_waits_for_another(autojump_clock):
    shop = Shop()
    for name in NAMES:
        await shop.send(name, 30)
    await drain(shop.worker)
    assert set(shop.notes()[:6]) == set(NAMES)


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("key", [None, "one key"])
async def test_a_high_message_overtakes_prefetched_low_ones_which_then_resume(
    autojump_clock, concurrency, key
):
    shop = Shop(concurrency=concurrency)
    await shop.send("low", 1000)
    async with shop.running() as handle:
        await shop.wait_done(400)
        assert handle.statistics().in_flight > 20
        mark = len(shop.begun)
        await shop.send("high", 3, key=key)
        await shop.wait_done(1003)
    # Slots that one key cannot use go to low messages.
    assert shop.notes(mark)[: 3 * concurrency if key else 3].count("high") == 3
    lows = [order.id for order in shop.begun if order.note == "low"]
    assert sorted(lows) == list(range(1000))
    assert all(abs(id - place) < concurrency for place, id in enumerate(lows))


async def test_what_reaches_the_middle_during_a_burst_comes_before_the_low(autojump_clock):
    shop = Shop()
    await shop.send("low", 300)
    async with shop.running():
        await shop.wait_done(100)
        mark = len(shop.begun)
        await shop.send("high", 20)
        await trio.sleep(0.05)
        await shop.send("mid", 5)
        await shop.wait_done(325)
    assert shop.notes(mark)[:26] == ["high"] * 20 + ["mid"] * 5 + ["low"]


async def test_the_last_of_a_limit_goes_to_high_messages_and_the_limit_is_exact(autojump_clock):
    shop = Shop()
    await shop.send("low", 300)
    async with shop.running(message_limit=200):
        await shop.wait_done(190)
        await shop.send("high", 50)
        await trio.sleep(10)
    assert shop.notes() == ["low"] * 191 + ["high"] * 9
    assert await left(shop.worker, "low") == {"ready": 109}
    assert await left(shop.worker, "high") == {"ready": 41}


async def test_a_high_message_that_waits_for_its_retry_holds_nobody_up(autojump_clock):
    shop = Shop()
    waits = [RetryAfter(3)]

    def check(order):
        if order.note == "high" and waits:
            raise waits.pop()

    shop.check = check
    await shop.send("high", 1)
    await shop.send("low", 500)
    await drain(shop.worker, names=NAMES)
    assert shop.notes().index("high", 1) in (301, 302)  # as soon as it is due


async def test_deferred_messages_do_not_wait_for_a_batch_that_cannot_fill(autojump_clock):
    shop = Shop(1, batch=True, batch_size=10, batch_wait=3600)
    await shop.send("low", 35)
    await shop.send("high", 15, delay=1.5)
    await drain(shop.worker, names=NAMES)
    assert len(shop.done) == 50
    assert trio.current_time() < 10


async def test_a_low_message_runs_when_a_high_one_waits_for_its_key(autojump_clock):
    shop = Shop(key=lambda order: order.customer)
    await shop.send("low", 200)
    await shop.send("low", 2, "ann")
    async with shop.running():
        await shop.wait_done(190)
        await shop.send("high", 20)
        await shop.send("high", 1, "ann")
        await shop.send("high", 2000)
        await shop.wait_done(2223)
    anns = [order for order in shop.begun if order.customer == "ann"]
    assert [order.note for order in anns] == ["low", "low", "high"]
    assert shop.begun.index(anns[-1]) < 500


async def test_a_high_message_overtakes_low_suspects(autojump_clock):
    shop = Shop(concurrency=8)
    await shop.send("low", 90)
    shop.make_suspects("low")
    async with shop.running():
        await shop.wait_done(40)
        mark = len(shop.begun)
        await shop.send("high", 1)
        await shop.wait_done(91)
    assert "high" in shop.notes(mark)[:2]


@pytest.mark.parametrize("how", [refuse, hang])
@pytest.mark.parametrize("after", [0, 1, 50])
async def test_a_higher_broker_that_is_away_starves_nobody(autojump_clock, monkeypatch, how, after):
    shop = Shop()
    away = break_calls(monkeypatch, shop.brokers["high"], how)
    await shop.send("high", 300)
    await shop.send("low", 20)
    async with shop.running():
        await shop.wait_done(after)
        away.append(True)
        await trio.sleep(5)
        lows = shop.notes().count("low")
        away.clear()
        await shop.wait_done(320)
    assert lows == 20


async def test_a_receiver_that_ends_lets_the_lower_ones_go_on(autojump_clock):
    seen, group = [], ReceiverGroup()

    async def note(ctx):
        async for order in ctx:
            seen.append(order.note)
            await trio.sleep(0.01)

    async with (
        open_transport("memory://", JsonSerializer(Order)) as high,
        open_transport("memory://", JsonSerializer(Order)) as low,
        open_actor_system() as system,
    ):
        await high.send_many([Order(0, note="high")] * 1000)
        await low.send_many([Order(0, note="low")] * 10)
        router = MapMessageRouter(Route(Order, system.spawn(note)))
        system.spawn(ReceiverActor(low, router, group=group, rank=1))
        first = system.spawn(ReceiverActor(high, router, group=group, rank=0))
        await trio.sleep(0.505)
        first.stop()
        await trio.sleep(0.2)
    assert seen == ["high"] * 51 + ["low"] * 10


@pytest.mark.parametrize("seed", range(80))
async def test_any_mix_is_finished_once_in_key_order_and_within_its_limit(
    autojump_clock, monkeypatch, seed
):
    rng = random.Random(seed)
    batches = {"batch": True, "batch_size": 7, "batch_wait": rng.choice([0.1, 50])}
    shop = Shop(
        rng.choice([0, 0.01, 0.7]),
        concurrency=rng.choice([1, 3, 16]),
        key=rng.choice([None, lambda order: order.customer]),
        **rng.choice([{}, batches]),
    )
    away = break_calls(monkeypatch, shop.brokers[rng.choice(NAMES)], rng.choice([refuse, hang]))
    orders = [
        Order(id, rng.choice([None, "ann", "bob", "cy"]), rng.choice(NAMES)) for id in range(90)
    ]
    flaky = set(rng.sample(orders, 6))

    def check(order):
        if order in flaky:
            flaky.remove(order)
            raise RetryAfter(rng.choice([0, 0.3, 4]))

    async def publish(order):
        await send(shop.worker, [order], to=order.note, key=order.customer)

    shop.check = check
    for order in orders[:40]:
        await publish(order)
    for name in rng.sample(NAMES, rng.randrange(3)):
        shop.make_suspects(name)
    limit = rng.choice([90, rng.randrange(1, 90)])
    async with shop.running(message_limit=limit):
        for order in orders[40:]:
            await trio.sleep(rng.choice([0, 0, 0.01, 0.5]))
            await publish(order)
            if rng.random() < 0.05:
                away.append(True)
                await trio.sleep(rng.choice([0.2, 1.5]))
                away.clear()
        await shop.wait_done(limit, within=10_000)
        await trio.sleep(100)

    assert len(shop.done) == len(set(shop.done)) == limit
    for name in NAMES:
        for customer in ("ann", "bob", "cy"):
            sent, done = (
                [o for o in each if (o.note, o.customer) == (name, customer)]
                for each in (orders, shop.done)
            )
            assert done == sent[: len(done)]
    assert sum([sum((await left(shop.worker, name)).values()) for name in NAMES]) == 90 - limit
