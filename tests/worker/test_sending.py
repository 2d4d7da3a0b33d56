"""The handler's context, named endpoints and the handle."""

import gc
import sqlite3
from contextlib import closing

import anyio
import pytest
from opentelemetry import trace

from nexus_trio import (
    ConfigurationError,
    Endpoint,
    HandlerContext,
    LifecycleThresholds,
    Producer,
    RetryPolicy,
    Worker,
)
from nexus_trio.messenger.envelope import Outgoing
from tests.support.messages import Order, Refund, orders
from tests.support.telemetry import Recording
from tests.support.workers import drain, left, parked, send, started

ONCE = RetryPolicy(max_retries=0)
SEND_ONLY = {"default": "memory://", "out": Endpoint("memory://", consume=False)}


async def test_the_attempt_survives_recycles(loop, autojump_clock):
    worker, seen = Worker("memory://", loop=loop), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        seen.append((ctx.attempt, ctx.envelope.delivery.headers["tenant"]))
        raise OSError

    await send(worker, orders(1), headers={"tenant": "acme"})
    for _ in range(4):
        await worker.run(thresholds=LifecycleThresholds(failure_limit=1))
    assert seen == [(attempt, "acme") for attempt in (1, 2, 3, 4)]
    assert await left(worker) == {"failed": 1}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_forgotten_await_fails_the_message(loop, autojump_clock):
    worker = Worker(SEND_ONLY, loop=loop, retry=ONCE)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        ctx.send(Refund(1), to="out")

    await send(worker, orders(1))
    await drain(worker)
    gc.collect()
    assert ["await ctx.send" in each.error for each in await parked(worker)] == [True]


async def test_the_ack_waits_until_the_broker_has_what_was_sent(loop, autojump_clock, monkeypatch):
    worker = Worker(SEND_ONLY, loop=loop)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1), to="out")

    async def publish_slowly(*args, **options):
        await anyio.sleep(5)
        return await publish(*args, **options)

    async with started(worker) as handle:
        publish = handle.transports["out"].publish
        monkeypatch.setattr(handle.transports["out"], "publish", publish_slowly)
        await handle.send(Order(1))
        await anyio.sleep(4)
        assert (await left(worker), await left(worker, "out")) == ({"in_flight": 1}, {})
    assert (await left(worker), await left(worker, "out")) == ({}, {"ready": 1})


async def test_a_send_to_an_unknown_endpoint_fails_the_message(loop, autojump_clock):
    worker = Worker(SEND_ONLY, loop=loop, retry=ONCE)

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1), to="uot")

    await send(worker, orders(1))
    await drain(worker)
    [failed] = await parked(worker)
    assert "no endpoint 'uot'; the endpoints are: default, out" in failed.error


@pytest.mark.parametrize("threaded", [False, True])
async def test_the_trace_is_carried_on(loop, autojump_clock, monkeypatch, threaded):
    worker, recording = Worker("memory://", loop=loop), Recording()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", recording.providers["tracer_provider"])

    async def ship(order: Order, ctx: HandlerContext):
        with recording.tracer.start_as_current_span("ship"):
            await ctx.send(Refund(1))

    def ship_in_thread(order: Order, ctx: HandlerContext):
        with recording.tracer.start_as_current_span("ship"):
            ctx.send(Refund(1))

    worker.handler(ship_in_thread if threaded else ship)

    @worker.handler
    async def refund(refund: Refund): ...

    await send(worker, orders(1))
    await drain(worker)
    received = {span.attributes["nexus.message.type"]: span for span in recording.spans()}
    [shipping] = recording.spans("ship")
    assert shipping.parent.span_id == received["Order"].context.span_id
    sends = {span.context.span_id: span for span in recording.spans("messenger.send")}
    assert sends[received["Refund"].parent.span_id].parent.span_id == shipping.context.span_id


async def test_a_disabled_sdk_still_passes_baggage_on(autojump_clock, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", Recording().providers["tracer_provider"])
    worker, seen = Worker("memory://"), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1))

    @worker.handler
    async def refund(refund: Refund, ctx: HandlerContext):
        seen.append(ctx.envelope.headers.get("baggage"))

    await send(worker, orders(1), headers={"baggage": "tenant=acme"})
    await drain(worker)
    assert seen == ["tenant=acme"]


class Digits:
    def encode(self, message):
        return str(message.id).encode(), {}

    def decode(self, body, headers):
        return Order(int(body))


async def test_each_endpoint_has_its_own_default_type_or_serializer(autojump_clock):
    endpoints = {
        "refunds": Endpoint("memory://", default=Refund),
        "digits": Endpoint("memory://", serializer=Digits()),
        "plain": "memory://",
    }
    worker, seen = Worker(endpoints), set()

    @worker.handler
    async def either(message: Order | Refund):
        seen.add(message)

    for name, body in [("refunds", b'{"id": 1}'), ("digits", b"2"), ("plain", b'{"id": 3}')]:
        async with worker.connect(name) as transport:
            await transport.publish([Outgoing(body, {}, None)])
    await drain(worker)
    assert seen == {Refund(1), Order(2)}
    assert ["no type header" in each.error for each in await parked(worker, "plain")] == [True]


async def test_a_batch_may_mix_the_types_of_a_union(loop, autojump_clock):
    worker, seen = Worker("memory://", loop=loop), []

    @worker.handler
    async def either(batch: list[Order | Refund]):
        seen.append(batch)

    await send(worker, [Order(1), Refund(2)])
    await drain(worker)
    assert seen == [[Order(1), Refund(2)]]


def make_relay():
    worker, seen = Worker({"a": "memory://", "b": "memory://", **SEND_ONLY}), []

    @worker.handler
    async def relay(order: Order, ctx: HandlerContext):
        seen.append(order.id)
        if order.id < 30:
            await ctx.send(Order(order.id + 1), to="ba"[order.id % 2], delay=order.id % 3 / 10)

    return worker, seen


async def test_until_empty_waits_for_endpoints_that_feed_each_other(autojump_clock):
    worker, seen = make_relay()
    await send(worker, orders(1), to="a")
    await send(worker, orders(1), to="out")
    await drain(worker)
    assert (seen, await left(worker, "out")) == (list(range(31)), {"ready": 1})


async def test_names_chooses_what_is_consumed(autojump_clock):
    worker, seen = make_relay()
    await send(worker, orders(1), to="a")
    await drain(worker, names=["a"])
    assert (seen, await left(worker, "b")) == ([0], {"ready": 1})


@pytest.mark.parametrize(
    ("names", "complaint"),
    [(["c"], "no endpoint 'c'"), (["out"], "consume=False"), ("a", "a list"), ([], "no endpoint")],
)
async def test_wrong_names_are_refused(names, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        await make_relay()[0].run(names=names)


async def test_the_handle_tells_of_a_recycle_and_still_sends(loop, autojump_clock):
    worker = Worker("memory://", loop=loop)

    @worker.handler
    async def ship(order: Order):
        await anyio.sleep(100)

    async with started(worker, thresholds=LifecycleThresholds(time_limit=5)) as handle:
        await handle.send(Order(1))
        assert "uptime" in await handle.wait_stopping()
        assert anyio.current_time() == 5
        await handle.send(Order(2))
        handle.shutdown(3)
    assert (anyio.current_time(), await left(worker)) == (8, {"ready": 2})
    assert "uptime" in await handle.wait_stopping()


@pytest.mark.parametrize("value", [True, False, "", lambda order: b""])
async def test_a_unique_value_that_all_messages_would_share_is_refused(value):
    worker = Worker("memory://")
    with pytest.raises(ConfigurationError, match="unique must be a value that tells"):
        await send(worker, [Order(1)], unique=value)
    assert await left(worker) == {}


def test_a_unique_send_that_fails_in_a_transaction_leaves_its_value_free(tmp_path):
    path = tmp_path / "queue.db"
    with Producer(f"sqlite:///{path}") as producer, closing(sqlite3.connect(path)) as db:
        producer.send(Order(0))
        db.execute(
            "CREATE TEMP TRIGGER no BEFORE INSERT ON nexus_messages "
            "BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )
        with db, pytest.raises(sqlite3.IntegrityError, match="refused"):
            producer.send(Order(1), unique="a", connection=db)
        assert producer.send(Order(1), unique="a") is not None
