"""Quick calls share a trip to the asyncio loop or to a thread, and nobody can tell."""

import asyncio
import functools
import gc
import logging
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from nexus_trio import HandlerContext, LifecycleThresholds, RetryPolicy, Worker
from nexus_trio.worker import relay
from nexus_trio.worker.relay import Relay
from tests.support.messages import Order, Refund, orders
from tests.support.telemetry import Recording
from tests.support.workers import drain, left, parked, send, started, until

tenant = ContextVar("tenant", default=None)


@pytest.fixture(params=["asyncio", "thread"])
def make(request):
    """Makes a worker from a function, which yields the seconds for which the handler waits."""

    def make(steps, retry=RetryPolicy(), **options):  # noqa: B008
        async def on_asyncio(order: Order, ctx: HandlerContext):
            for seconds in steps(order, ctx) or ():
                await asyncio.sleep(seconds)

        def in_thread(order: Order, ctx: HandlerContext):
            for seconds in steps(order, ctx) or ():
                time.sleep(seconds)

        is_async = request.param == "asyncio"
        worker = Worker("memory://", loop="asyncio" if is_async else "trio", retry=retry)
        worker.handler(**options)(on_asyncio if is_async else in_thread)
        return worker

    return make


@pytest.fixture
def trips(monkeypatch):
    """Each is as long as any may be, so that many calls fit in on a busy machine too."""
    monkeypatch.setattr(relay, "TRIP_SECONDS", 1)
    made, call = [], Relay.call
    monkeypatch.setattr(Relay, "call", lambda *given: made.append(1) or call(*given))
    return made


async def test_quick_calls_share_trips_and_still_stand_alone(make, trips, monkeypatch):
    recording, seen = Recording(), []
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", recording.providers["tracer_provider"])

    def ship(order, ctx):
        id = trace.get_current_span().attributes["messaging.message.id"]
        seen.append((order.id, tenant.get(), ctx.envelope.message is order, id == ctx.envelope.id))
        tenant.set(order.id)
        if order.id == 0:  # as when a pool connects
            yield 0.05

    await send(worker := make(ship), orders(2000))
    async with started(worker, measure=True) as handle:
        await until(lambda: handle.statistics().processed == 2000)
    assert seen == [(id, None, True, True) for id in range(2000)]
    assert 0 < len(trips) < 500
    assert [sum(each.buckets) for each in handle.metrics() if each.buckets] == [2000]


async def test_unsampled_messages_that_share_a_trip_share_no_trace(make, monkeypatch):
    provider, traces = TracerProvider(ParentBasedTraceIdRatio(0), shutdown_on_exit=False), []

    def ship(order, ctx):
        for _ in range(2):
            traces.append((order.id, trace.get_current_span().get_span_context().trace_id))
            yield 0

    await send(worker := make(ship), orders(500))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    await drain(worker)
    assert len(set(traces)) == len({id for _, id in traces}) == 500


async def test_a_slow_call_holds_up_neither_what_came_along_nor_the_acks_before_it(make):
    may_end = threading.Event()

    def ship(order, ctx):
        while order.id == 2500 and not may_end.is_set():
            yield 0.01

    await send(worker := make(ship, concurrency=2), orders(3000))
    async with started(worker) as handle:
        try:
            await until(lambda: handle.statistics().processed == 2999)
            assert [(each.messages, each.attempt) for each in handle.running()] == [(1, 1)]
        finally:
            may_end.set()
    assert await left(worker) == {}


@pytest.mark.parametrize("seed", range(6))
async def test_trips_lose_repeat_and_reorder_nothing_across_failures_and_stops(make, seed, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    dice, done, count = random.Random(seed), [], 4000
    mishaps = {id: dice.choice(["raise", "hang", "dawdle"]) for id in dice.sample(range(count), 30)}

    def ship(order, ctx):
        match mishaps.pop(order.id, None):
            case "raise":
                raise OSError
            case "hang":
                yield 0.2
            case "dawdle":
                yield 0.03
        done.append(order)

    worker = make(ship, RetryPolicy(delay=0), concurrency=dice.choice([1, 3, 20]), timeout=0.1)
    messages = [Order(id, dice.choice([None, f"c{dice.randrange(200)}"])) for id in range(count)]
    await send(worker, messages, key=lambda order: order.customer)
    while await left(worker):
        before, limit = len(done), dice.randint(1, 1500)
        limits = LifecycleThresholds(message_limit=limit, time_limit=dice.uniform(0.01, 0.3))
        await drain(worker, thresholds=limits, shutdown_timeout=dice.choice([0, 1]))
        assert len(done) - before <= limit
    assert Counter(done) == Counter(messages)
    keyed = [order for order in done if order.customer]
    assert sorted(keyed, key=lambda o: o.customer) == sorted(
        keyed, key=lambda o: (o.customer, o.id)
    )


async def test_no_call_begins_on_a_lease_that_a_freeze_may_have_ended(make, monkeypatch):
    renewed, seen, now = [], [], time.time

    def ship(order, ctx):
        seen.append(bool(renewed))
        if order.id == 1500:
            monkeypatch.setattr(time, "time", lambda: now() + 3600)

    await send(worker := make(ship), orders(2000))
    async with started(worker) as handle:
        renew = (transport := handle.transports["default"]).renew
        monkeypatch.setattr(transport, "renew", lambda held: renewed.append(1) or renew(held))
        await until(lambda: len(seen) == 2000)
    assert seen == [False] * 1501 + [True] * 499


async def test_a_finished_call_keeps_no_message_alive(make):
    worker = make(lambda order, ctx: None, concurrency=3)
    await send(worker, [Order(id, "unlike any other") for id in range(500)])
    async with started(worker) as handle:
        await until(lambda: handle.statistics().processed == 500)
        alive = [each for each in gc.get_objects() if type(each) is Order]
        assert [each for each in alive if each.customer == "unlike any other"] == []


async def test_each_call_in_a_thread_has_its_own_middleware_sends_and_failure(loop, trips):
    seen, refunds = [], []

    @contextmanager
    def set_tenant(message, ctx):
        tenant.set(str(ctx.envelope.message.id))
        yield

    worker = Worker(
        "memory://", loop=loop, middleware=[set_tenant], retry=RetryPolicy(max_retries=0)
    )

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        seen.append(tenant.get())
        if order.id % 100 == 50:
            ctx.send(Refund(order.id, tenant.get()))
        if order.id == 777:
            raise OSError(order.id)

    @worker.handler(batch_wait=0)
    async def refund(batch: list[Refund]):
        refunds.extend(batch)

    await send(worker, orders(1000))
    await drain(worker)
    assert (seen, len(trips) < 500) == (list(map(str, range(1000))), True)
    assert refunds == [Refund(id, str(id)) for id in range(50, 1000, 100)]
    assert [(each.id, each.error) for each in await parked(worker)] == [("778", "OSError: 777")]


async def test_a_def_decorator_around_an_async_function_is_cancelled_within_a_trip(real_clock):
    worker, done = Worker("memory://", retry=RetryPolicy(max_retries=0)), []

    def logged(function):
        return functools.wraps(function)(lambda order: function(order))

    @worker.handler(timeout=10)
    @logged
    async def ship(order: Order):
        if order.id == 250:
            real_clock.jump(10)
        await (trio.sleep_forever() if order.id == 250 else trio.lowlevel.checkpoint())
        done.append(order.id)

    await send(worker, orders(300))
    assert await drain(worker) == "the queue is empty"
    assert (len(set(done)), [each.id for each in await parked(worker)]) == (299, ["251"])


async def test_no_bulk_call_begins_while_an_urgent_message_waits(loop, trips):
    worker, begun = Worker({"urgent": "memory://", "bulk": "memory://"}, loop=loop), []

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        begun.append(order.id)
        if order.id > 0 and order.id % 200 == 0:
            ctx.send(Order(-order.id), to="urgent")
            while not trio.from_thread.run(is_fetched):
                pass

    async def is_fetched():
        await trio.lowlevel.checkpoint()
        return (await handle.transports["urgent"].statistics()).ready == 0

    async with started(worker, names=["urgent", "bulk"]) as handle:
        await send(worker, orders(2000), to="bulk")
        await until(lambda: len(begun) == 2009)
    assert [begun[begun.index(id) + 1] for id in range(200, 2000, 200)] == [
        -id for id in range(200, 2000, 200)
    ]
    assert len(trips) < 1000


async def test_urgent_messages_do_not_wait_in_a_trip_while_bulk_ones_begin():
    worker, begun, waiting = Worker({"urgent": "memory://", "bulk": "memory://"}), [], []

    @worker.handler
    def ship(order: Order):
        begun.append(order.id)
        time.sleep(0)  # lets Trio run

    @worker.handler
    async def refund(refund: Refund):
        waiting.append(1000 - len(begun))

    await send(worker, orders(1000), to="urgent")
    await send(worker, [Refund(1, "")], to="bulk")
    await drain(worker, names=["urgent", "bulk"])
    assert waiting in ([0], [1])  # the last may be on its way to the thread


async def test_a_thread_that_cannot_start_fails_the_attempt(monkeypatch):
    worker = Worker("memory://", retry=RetryPolicy(max_retries=0))

    @worker.handler
    def ship(order: Order): ...

    async def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    await send(worker, orders(1))
    monkeypatch.setattr(trio.to_thread, "run_sync", refuse)
    await drain(worker)
    assert [each.error for each in await parked(worker)] == ["RuntimeError: can't start new thread"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_middleware_that_swallows_errors_does_not_hide_a_send_that_was_never_made():
    worker = Worker(
        "memory://", middleware=[lambda *_: suppress(Exception)], retry=RetryPolicy(max_retries=0)
    )

    async def ship(order, ctx):
        ctx.send(Refund(order.id, ""))

    @worker.handler
    def decorated(order: Order, ctx: HandlerContext):
        return ship(order, ctx)

    await send(worker, orders(1))
    await drain(worker)
    assert ["returned before a ctx.send" in each.error for each in await parked(worker)] == [True]


async def test_a_failure_is_logged_in_the_span_of_its_own_message(make, monkeypatch, caplog):
    recording, failed, logged = Recording(), [], []
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", recording.providers["tracer_provider"])
    monkeypatch.setattr(caplog.handler, "emit", lambda _: logged.append(trace.get_current_span()))

    def ship(order, ctx):
        if order.id % 200 == 199:
            failed.append(trace.get_current_span())
            raise OSError

    await send(worker := make(ship, RetryPolicy(max_retries=0)), orders(1000))
    await drain(worker)
    assert (len(failed), logged) == (5, failed)


async def test_only_the_call_that_has_begun_is_listed_as_running(make):
    handles, wrong = [], []

    def ship(order, ctx):
        running = [(each.message_id, each.messages) for each in handles[0].running()]
        if running != [(ctx.envelope.message_id, 1)]:
            wrong.append(order.id)

    async with started(worker := make(ship)) as handle:
        handles.append(handle)
        await send(worker, orders(500))
        await until(lambda: handle.statistics().processed == 500)
    assert wrong == []
