"""One history of a worker. Every choice comes from `random`, which `run` seeds."""

import random
from contextlib import contextmanager

import trio

from nexus_trio.testing import Faults, open_worker
from nexus_trio.transports.memory import MemoryBroker, MemoryTransport
from tests.simulation.lives import AuditedLife
from tests.simulation.oracle import Oracle
from tests.simulation.rush_hour import rush_hour
from tests.simulation.shop import MAX_RETRIES, Order, Receipt, Shop

CALM = Faults(crashes=0, lost_acks=0, outages=0, revocations=0)
STORMY = Faults(crashes=0.06, lost_acks=0.1, outages=0.1, revocations=0.15)
ENDINGS = ["message_limit", "failure_limit", "time_limit", "shutdown", "shutdown", "cancel"]


async def scenario():
    await (rush_hour if random.random() < 0.2 else a_few_messages)()


async def a_few_messages():
    """Every kind of handler and fault, in a history that is small enough to read."""
    oracle = Oracle()
    shop = Shop(oracle)
    faults = random.choice([CALM, CALM, Faults(), STORMY])
    # A handler's key orders what one worker holds; a revocation takes that away.
    if "broker" in shop.keyed_by or not faults.revocations:
        for message in shop.messages:
            if message.key is not None:
                oracle.keep_in_order(message)

    history = in_the_kit if random.random() < 0.2 else over_several_lives
    try:
        with trio.fail_after(3600):
            failed, attempts_are_exact = await history(shop, faults)
    finally:
        oracle.verdict()  # a broken promise says more than the hang that follows from it
    check_the_end(shop, faults, failed, attempts_are_exact)
    oracle.verdict()


async def in_the_kit(shop, faults):
    """As a user's test does it, with messages that arrive while the worker runs."""
    tasks = trio.lowlevel.current_statistics().tasks_living
    shop.worker.lifespan = lambda: new_life(shop.oracle)
    async with open_worker(shop.worker, faults=faults) as app:
        shop.oracle.parked = lambda: {each.message for each in app.failed}
        for message in shop.messages:
            await app.send(message, to="orders", key=shop.broker_key(message))
            await trio.sleep(random.choice([0, 0, 0.1]))
        await app.wait_idle()
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert set(app.handled) <= set(shop.oracle.finished)
    return {each.message: each.attempts for each in app.failed}, True


@contextmanager
def new_life(oracle):
    oracle.new_life()
    yield


async def over_several_lives(shop, faults):
    """Workers come and go on the same queues, and the last ones run until those are empty."""
    oracle, serializer = shop.oracle, shop.worker.serializer_for("orders")
    brokers = {name: MemoryBroker() for name in shop.worker.endpoints}

    def failed():
        stored = (each for broker in brokers.values() for each in broker.failed.values())
        return {serializer.decode(each.body, each.headers): each.attempts for each in stored}

    def queued():
        bodies = (entry.message for broker in brokers.values() for entry in broker.entries.values())
        return {serializer.decode(each.body, each.headers) for each in bodies}

    oracle.parked = failed
    producer = MemoryTransport(serializer, brokers["orders"])
    for message in shop.messages:
        await producer.send(message, key=shop.broker_key(message))

    endings, attempts_are_exact = random.choices(ENDINGS, k=random.choice([0, 1, 1, 1, 2])), True
    while queued():
        life = AuditedLife(shop, brokers, faults, endings.pop() if endings else "empty")
        await life.live()
        # A suspect's crash is counted ahead, and only the broker can take that back.
        attempts_are_exact &= not life.cut_off
        lost = set(shop.messages) - set(oracle.finished) - set(failed()) - queued()
        oracle.expect(not lost, f"{sorted(m.id for m in lost)} are lost")
        oracle.verdict()
    return failed(), attempts_are_exact


def check_the_end(shop, faults, failed, attempts_are_exact):
    expect, finished = shop.oracle.expect, shop.oracle.finished
    receipts = {each.order for each in [*finished, *failed] if isinstance(each, Receipt)}
    for message in shop.messages:
        expect(finished[message] or message in failed, f"{message} is lost")
        if shop.sends_receipts and isinstance(message, Order) and message not in failed:
            expect(message.id in receipts, f"the receipt for {message} is lost")
    for message, attempts in failed.items():
        fate = shop.doomed.get(message)
        expect(fate or not attempts_are_exact, f"{message} is parked with attempts to spare")
        if fate != "fatal":
            expect(attempts == MAX_RETRIES + 1, f"{message} is parked after {attempts} attempts")
    if faults is CALM:
        for message, times in finished.items():
            expect(times == 1, f"{message} was handled {times} times, with no fault")
        for message, times in shop.oracle.raised.items():
            expect(times <= MAX_RETRIES + 1, f"{message} failed {times} times")
