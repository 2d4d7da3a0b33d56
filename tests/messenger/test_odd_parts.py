"""Transports, behaviors and clocks that do not act as the built-in ones do."""

import gc
import math
import time
import weakref

import pytest
import trio

from nexus_trio import (
    Backoff,
    ConfigurationError,
    LifecycleThresholds,
    LifecycleWatchdog,
    Mailbox,
    MapMessageRouter,
    ReceiverActor,
    RetryAfter,
    RetryPolicy,
    Route,
    TransportError,
    open_actor_system,
)
from tests.messenger.rig import always, counts, open_rig, taking
from tests.support.messages import Order, orders
from tests.support.workers import until


@pytest.mark.parametrize(("kind", "cap"), [(RetryPolicy, 60), (Backoff, 5)])
def test_a_delay_that_max_delay_would_cut_is_an_error_that_shows_the_call(kind, cap):
    with pytest.raises(ConfigurationError, match=f"max_delay of {cap} s") as error:
        kind(delay=300)
    assert f"{kind.__name__}(delay=300, max_delay=300)" in str(error.value)


@pytest.mark.parametrize("how", ["release", "RetryAfter(0)"])
async def test_a_message_that_always_comes_straight_back_is_no_busy_loop(
    autojump_clock, queue, how
):
    offers = []

    async def unwilling(ctx):
        async for order in ctx:
            offers.append(order.id)
            if order.id == 0:
                ctx.release() if how == "release" else ctx.fail(RetryAfter(0))

    await queue.send_many(orders(50))
    async with open_rig(queue) as rig:
        rig.receive(rig.system.spawn(unwilling))
        await trio.sleep(10)
    assert 10 <= offers.count(0) <= 20
    assert await counts(queue) == {"delayed": 1}


async def test_an_error_in_waiting_for_recalls_restarts_the_receiver(autojump_clock, queue, caplog):
    errors = [TransportError("no news"), RuntimeError("a bug")]

    async def wait_recalled():
        await trio.sleep(1 if errors else math.inf)
        raise errors.pop()

    await queue.send_many(orders(10))
    async with open_rig(queue) as rig:
        rig.broker.wait_recalled = wait_recalled
        receiver = rig.receive(rig.actor(taking(1)))
        await rig.idle()
        assert receiver.statistics().restarts == 2
    assert rig.handled == list(range(10))
    assert "a bug" in caplog.text


async def test_a_recalled_retry_is_not_kept_in_memory(autojump_clock, queue):
    recall = trio.Semaphore(0)
    await queue.send_many(orders(100))
    async with open_rig(queue, basic=True) as rig:
        rig.broker.wait_recalled = recall.acquire
        rig.receive(rig.actor(always(RetryAfter(3600))))
        await until(lambda: len(rig.started) == 100)
        [intake] = rig.group.scheduler.intakes.values()
        assert len(intake.timetable) == 100
        rig.broker.fail("get")
        for job in intake.jobs:
            job.delivery.recalled = True
        recall.release()
        await until(lambda: not rig.held)
        assert (len(intake.timetable), intake.timetable.next_due) == (0, math.inf)


async def test_the_attributes_of_a_behavior_are_its_own_business(autojump_clock):
    class Cache:
        lifetime = 60
        supervision = "none"

        async def __call__(self, ctx):
            async for _ in ctx:
                ctx.reply(self.lifetime)

    async with open_actor_system() as system:
        assert await system.spawn(Cache()).ask("how long?") == 60


async def test_a_function_can_wrap_a_receiver_or_a_watchdog(autojump_clock, queue):
    def wrapped(behavior):
        async def wrapper(ctx):
            await behavior(ctx)

        return wrapper

    await queue.send_many(orders(3))
    async with open_rig(queue) as rig:
        spawn, router = rig.system.spawn, MapMessageRouter(Route(Order, rig.actor()))
        watchdog = spawn(wrapped(LifecycleWatchdog(LifecycleThresholds(message_limit=3))))
        spawn(wrapped(ReceiverActor(rig.broker, router, processed_listener=watchdog)))
        rig.broker.fail("get", times=20)
        await rig.system.wait_stopped()
    assert (rig.handled, await counts(queue)) == ([0, 1, 2], {})


class FirstReceiver:
    """It has only what the first release asked of a `Receiver`, with the same arguments."""

    state = "connected"  # its own, from before that name had a meaning

    def __init__(self, inner):
        self._inner = inner
        for name in ["serializer", "max_message_size", "lease", "attributes", "wait_recalled"]:
            setattr(self, name, getattr(inner, name))
        for name in ["ack", "reject", "release", "renew", "record_attempts"]:
            setattr(self, name, getattr(inner, name))

    async def get(self, limit, max_bytes):
        return await self._inner.get(limit, max_bytes)

    async def wait(self, timeout):
        await self._inner.wait(timeout)


async def test_a_receiver_with_no_abilities_has_its_retries_wait_in_memory(autojump_clock, queue):
    async def later(order):
        if order.id == 0 and trio.current_time() < 600:
            raise RetryAfter(600)

    await queue.send_many(orders(3))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(later), source=FirstReceiver(queue))
        await trio.sleep(599)
        assert (rig.started, await counts(queue)) == ([0, 1, 2], {"in_flight": 1})
        await rig.idle()
    assert rig.handled == [1, 2, 0]


@pytest.mark.parametrize("step", [3600, -3600])
async def test_a_step_of_the_wall_clock_repeats_and_delays_nothing(
    autojump_clock, queue, monkeypatch, step
):
    real_time = time.time
    await queue.send_many(orders(100))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(taking(0.1)))
        await trio.sleep(3.05)
        monkeypatch.setattr(time, "time", lambda: real_time() + step)
        await rig.idle()
    assert sorted(rig.started) == list(range(100))
    assert rig.times[-1] == pytest.approx(9.9)


async def test_nothing_starts_on_a_lease_that_ran_out_while_the_machine_slept(
    autojump_clock, queue, monkeypatch
):
    """Trio's clock stands still meanwhile. Only the wall clock shows that time has passed."""
    real_time = time.time
    await queue.send_many(orders(100))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(taking(0.1)))
        await trio.sleep(3.05)
        assert rig.held > 2
        started = list(rig.started)
        for entry in list(queue.broker.leased.values()):  # another worker takes all, and acks it
            queue.broker.hand_back(entry)
        await queue.ack(await queue.get(100, 2**20))
        monkeypatch.setattr(time, "time", lambda: real_time() + 3600)
        await rig.idle()
    assert rig.started == started


async def test_headers_count_against_the_cap_on_bytes(autojump_clock, queue):
    await queue.send_many(orders(2000), headers={"note": "x" * 60_000}, key="same")
    async with open_rig(queue, traced=False) as rig:
        rig.receive(rig.actor(taking(100), concurrency=10))
        for _ in range(20):
            await trio.sleep(0.2)
            assert 0 < rig.held <= 64 * 2**20 // 60_000 + 1


@pytest.mark.parametrize("trouble", ["refused", "no acks", "retries", "in the mailbox"])
async def test_a_receiver_that_is_cancelled_keeps_no_message_alive(autojump_clock, queue, trouble):
    """The collector does not see jobs, so one that is left in a cycle would stay for good."""
    seen, decode = [], queue.serializer.decode

    def watched(body, headers):
        seen.append(weakref.ref(message := decode(body, headers)))
        return message

    async def run():
        with trio.move_on_after(0.7):
            async with open_rig(queue, traced=False, basic=True) as rig:
                rig.broker.fail("ack"), rig.broker.fail("release")
                handle = {"no acks": None, "retries": always(RetryAfter(60))}
                target = rig.actor(
                    handle.get(trouble, taking(0.05)),
                    mailbox=Mailbox(1 if trouble == "refused" else 99),
                )
                if trouble != "no acks":
                    rig.broker.fail("ack", 0)
                rig.receive(target)
                await trio.sleep_forever()

    queue.serializer.decode = watched
    await queue.send_many(orders(100))
    await run()
    gc.collect()
    assert seen
    assert [reference() for reference in seen] == [None] * len(seen)


async def test_a_transports_block_is_logged_once_a_busy_handler_is_free(
    autojump_clock, queue, caplog
):
    async def last_is_slow(order):
        if order.id == 99:
            await trio.sleep(3)
            raise RetryAfter(600)

    await queue.send_many(map(Order, range(100)))
    async with open_rig(queue, basic=True) as rig:
        rig.broker.blocked_by = lambda: rig.started[-1:] == [99] and "its commit is full"
        rig.broker.wait = lambda *_: trio.sleep_forever()
        rig.receive(rig.actor(last_is_slow))
        await trio.sleep(10)
    assert caplog.text.count("is blocked: its commit is full") == 1
