"""`ask` from handlers, and what a reply may be."""

import anyio
import pydantic
import pytest
import trio
from opentelemetry import trace

from nexus_trio import (
    AskError,
    ConfigurationError,
    Endpoint,
    HandlerContext,
    LifecycleThresholds,
    RetryPolicy,
    TransportError,
    Worker,
)
from nexus_trio.testing import Faults, open_worker, simulate
from nexus_trio.transports.memory import MemoryBroker
from tests.support.messages import Order, Refund, orders
from tests.support.telemetry import Recording
from tests.support.workers import drain, left, parked, send, started

ONCE = RetryPolicy(max_retries=0)


class Quote(pydantic.BaseModel):
    cents: int


@pytest.mark.parametrize("blocking", [False, True])
def test_handlers_ask_each_other_through_crashes(loop, blocking, caplog):
    async def main():
        worker, seen = Worker("redis://127.0.0.1:1/a", loop=loop), set()

        async def awaiting(order: Order, ctx: HandlerContext):
            seen.add((order.id, await ctx.ask(Refund(order.id), reply=int, timeout=600)))

        def in_thread(order: Order, ctx: HandlerContext):
            seen.add((order.id, ctx.ask(Refund(order.id), reply=int, timeout=600)))

        @worker.handler(concurrency=3)
        async def price(refund: Refund):
            await anyio.sleep(1)
            return 10 * refund.id

        worker.handler(concurrency=2)(in_thread if blocking else awaiting)
        async with open_worker(worker, faults=Faults()) as app:
            for order in orders(6):
                await app.send(order)
            await app.wait_idle()
        assert seen == {(id, 10 * id) for id in range(6)}

    simulate(main, seeds=range(8))


@pytest.mark.parametrize(
    ("value", "reply"),
    [(None, None), (Order(1), Order), ([Quote(cents=5)], list[Quote]), (Quote(cents=5), Quote)],
)
@pytest.mark.parametrize("kind", ["async", "def", "batch", "actor"])
async def test_the_reply_is_what_was_returned(loop, autojump_clock, kind, value, reply):
    worker = Worker("memory://", loop=loop)

    async def one(order: Order):
        return value

    async def many(batch: list[Order]):
        return value

    def blocking(order: Order):
        return value

    async def actor(ctx):
        async for _ in ctx:
            ctx.reply(value)

    if kind == "actor":
        worker.actor(Order)(actor)
    else:
        worker.handler({"async": one, "batch": many, "def": blocking}[kind])
    async with open_worker(worker) as app:
        assert await app.ask(Order(1), reply=reply) == value
        assert await worker.async_producer().ask(Order(1), reply=reply) == value


async def test_asks_among_quick_calls_on_asyncio_get_their_own_replies():
    worker, answers = Worker("memory://", loop="asyncio"), {}

    @worker.handler
    async def ship(order: Order):
        return order.id

    async def ask(id):
        for order in orders(30):
            await handle.send(order)
        answers[id] = await handle.ask(Order(id))

    async with started(worker) as handle, trio.open_nursery() as nursery:
        for id in range(100, 200):
            nursery.start_soon(ask, id)
    assert answers == {id: id for id in range(100, 200)}


@pytest.mark.parametrize(
    ("value", "complaint", "calls"),
    [(object(), "parked.*reply cannot be encoded", 1), ("text", "not of the type asked for", 1)],
)
async def test_a_bad_reply_is_an_error_and_no_reason_to_retry(
    autojump_clock, value, complaint, calls
):
    worker, seen = Worker("memory://"), []

    @worker.handler
    async def ship(order: Order):
        seen.append(order)
        return value

    async with open_worker(worker) as app:
        with pytest.raises(AskError, match=complaint):
            await app.ask(Order(1), reply=int)
        with pytest.raises(AskError, match=r"parked.*unknown type"):
            await app.ask(Refund(1))
    assert len(seen) == calls


async def test_a_question_cannot_be_unique(autojump_clock):
    worker, _ = asking_itself()
    async with started(worker) as handle:
        for asker in handle, worker.async_producer():
            with pytest.raises(ConfigurationError, match="ask takes no `unique`"):
                await asker.ask(Refund(1), unique="a")


async def test_a_late_reply_is_dropped_and_all_of_it_is_counted_and_traced(
    autojump_clock, monkeypatch
):
    worker, recording = Worker("memory://"), Recording()
    provider = recording.providers["tracer_provider"]
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    @worker.handler
    async def ship(order: Order):
        await trio.sleep(order.id)
        return order.id

    async with started(worker) as handle:
        with pytest.raises(TimeoutError, match="no reply came within 5 s"):
            await handle.ask(Order(10), timeout=5)
        assert (await handle.ask(Order(1)), trio.current_time()) == (1, 11)
    totals = {each.name.removeprefix("nexus.messenger."): each.value for each in handle.metrics()}
    names = ["asks.sent", "asks.resolved", "asks.timed_out", "replies.sent"]
    assert [totals[name] for name in names] == [2, 1, 1, 2]
    asks = {each.context.span_id for each in recording.spans("messenger.ask")}
    assert {each.parent.span_id for each in recording.spans("messenger.send")} == asks


async def test_a_message_that_carries_the_header_on_cannot_reply(autojump_clock):
    worker = Worker("memory://", carry_headers=["X-Nexus-Correlation-Id"])

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        await ctx.send(Refund(1))
        await trio.sleep(1)
        return "ship"

    @worker.handler
    async def refund(refund: Refund):
        return "refund"

    async with open_worker(worker) as app:
        assert await app.ask(Order(1)) == "ship"


@pytest.mark.parametrize(
    ("how", "complaint"),
    [("itself", "raise its concurrency"), ("circle", "raise its concurrency"),
     ("key", "another key"), ("route key", "another key")],
)  # fmt: skip
async def test_a_handler_in_the_way_of_its_own_reply_is_told_at_once(
    loop, autojump_clock, how, complaint
):
    worker = Worker("memory://", loop=loop, retry=ONCE)
    key = (lambda message: message.customer) if how == "route key" else None

    @worker.handler(key=key)
    async def ship(order: Order, ctx: HandlerContext):
        question = Order(1) if how == "itself" else Refund(1, "ada")
        await ctx.ask(question, key="ada" if how == "key" else None)

    @worker.handler(key=key)
    async def refund(refund: Refund, ctx: HandlerContext):
        await ctx.ask(Order(2))

    await send(worker, [Order(0, "ada")], key="ada")
    await drain(worker)
    errors = [each.error for each in await parked(worker)]
    assert all("DeadlockError" in each and complaint in each for each in errors)
    assert (await left(worker), trio.current_time() < 1) == ({"failed": len(errors)}, True)
    assert errors


def asking_itself(dsn="memory://", seconds=0.1):
    worker, answers = Worker(dsn, retry=ONCE), []

    @worker.handler(concurrency=2)
    async def ship(order: Order, ctx: HandlerContext):
        await trio.sleep(0.1)
        answers.append(await ctx.ask(Refund(order.id)))

    @worker.handler
    async def price(refund: Refund):
        await trio.sleep(seconds)
        return refund.id

    return worker, answers


async def test_a_question_is_answered_though_the_askers_outrank_its_endpoint(autojump_clock):
    worker, answers = asking_itself(
        {"default": "memory://", "low": Endpoint("memory://", types=[Refund])}
    )
    await send(worker, orders(50))
    await drain(worker, names=["default", "low"])
    assert (sorted(answers), trio.current_time() < 20) == (list(range(50)), True)


@pytest.mark.parametrize("limit", [1, 2, 7, 50])
async def test_questions_do_not_count_towards_the_message_limit(autojump_clock, limit):
    worker, answers = asking_itself()
    await send(worker, orders(300))
    await drain(worker, thresholds=LifecycleThresholds(message_limit=limit))
    assert (sorted(answers), await left(worker)) == (list(range(limit)), {"ready": 300 - limit})


@pytest.mark.parametrize("backlog", [0, 300])
async def test_a_suspect_that_runs_alone_gets_its_reply(autojump_clock, caplog, backlog):
    broker = MemoryBroker()
    worker, answers = asking_itself(Endpoint("memory://", options={"broker": broker}))
    await send(worker, orders(1 + backlog))
    [delivery] = broker.take(1, 2**30, 0)
    entry = broker.entries[delivery.id]
    entry.crashes, entry.suspect = 3, True
    broker.hand_back(entry)
    await drain(worker)
    assert "alone" in caplog.text
    assert (sorted(answers), await left(worker)) == (list(range(1 + backlog)), {})


@pytest.mark.parametrize(
    ("stop_after", "answered", "remaining"), [(0.05, [], {"ready": 2}), (0.15, [0], {})]
)
async def test_a_recycle_waits_only_for_an_answer_that_is_under_way(
    autojump_clock, stop_after, answered, remaining
):
    worker, answers = asking_itself(seconds=8)
    await send(worker, orders(1))
    async with started(worker, shutdown_timeout=60):
        await trio.sleep(stop_after)
    assert (answers, await left(worker), trio.current_time() < 9) == (answered, remaining, True)


async def refuse(*_):
    raise TransportError("permission denied")


async def test_a_timeout_says_why_the_reply_could_not_be_read(autojump_clock):
    async with started(asking_itself()[0]) as handle:
        await trio.sleep(1)
        handle.transports["default"].state.read = refuse
        with pytest.raises(TimeoutError, match="permission denied"):
            await handle.ask(Refund(1))


async def test_a_reply_that_cannot_be_stored_does_not_stop_the_acks_for_good(autojump_clock):
    worker, _ = asking_itself()
    async with started(worker) as handle:
        handle.transports["default"].state.write = refuse
        with pytest.raises(TimeoutError):
            await handle.ask(Refund(1))
        assert await left(worker) == {"in_flight": 1}
        await handle.send(Refund(2))
        await trio.sleep(60)
        assert await left(worker) == {}


async def test_large_replies_are_stored_a_few_at_a_time(autojump_clock):
    worker, sizes = Worker("memory://"), []

    @worker.handler(concurrency=12)
    async def ship(order: Order):
        await trio.sleep(1)
        return "x" * 2**20

    async with started(worker) as handle, trio.open_nursery() as nursery:
        state = handle.transports["default"].state

        async def write(entries, seconds, original=state.write):
            sizes.append(len(entries))
            await original(entries, seconds)

        state.write = write
        for order in orders(12):
            nursery.start_soon(handle.ask, order)
    assert (sum(sizes), max(sizes) <= 4) == (12, True)
