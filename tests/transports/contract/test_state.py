"""Shared state, and what is built on it: unique messages, replies, pauses and schedules."""

import asyncio

import pytest
import trio

from nexus_trio import (
    AskError,
    AsyncProducer,
    ConfigurationError,
    Endpoint,
    HealthState,
    Paused,
    Producer,
    RetryPolicy,
    Swap,
    Worker,
)
from nexus_trio.messenger.receiver import pausing
from tests.support.brokers import Note, assert_counts, notes, numbers, take
from tests.support.messages import Order
from tests.support.workers import started, until


@pytest.fixture
def endpoint(broker):
    return Endpoint(broker.dsn, options=broker.options())


@pytest.fixture
def with_state(endpoint, monkeypatch):
    if not endpoint.keeps_state:
        pytest.skip("this broker keeps no state")
    monkeypatch.setattr(pausing, "LOOK_SECONDS", 0.05)


async def test_a_broker_has_state_or_says_that_it_has_none(endpoint, transport):
    assert (transport.state is not None) == endpoint.keeps_state
    if transport.state is None:
        for attempt in (
            lambda: transport.send(Note(1), unique="a"),
            transport.pause,
            lambda: AsyncProducer(endpoint).ask(Note(1)),
        ):
            with pytest.raises(ConfigurationError, match="keeps none"):
                await attempt()
        await assert_counts(transport)


async def test_entries_are_shared_swapped_and_expire(with_state, broker, transport):
    state, odd = transport.state, b"\0\xff'%s"
    assert await state.read(["a"]) == [None]
    await state.write({"a": odd, "b": b""}, 600)
    await state.write({"brief": b"1"}, 0.05)
    async with broker.open() as other:
        assert await other.state.read(["b", "none", "a"]) == [b"", None, odd]
        made = [await other.state.swap(Swap("a", old, b"2", 600)) for old in (None, b"", odd, odd)]
    assert (made, await state.read(["a"])) == ([False, False, True, False], [b"2"])
    await trio.sleep(0.06)
    await state.prune()
    assert await state.read(["brief", "b"]) == [None, b""]
    assert await state.swap(Swap("brief", None, b"2", 600))


async def test_of_racing_sends_with_one_value_only_one_is_queued(with_state, broker, transport):
    results = []

    async def race():
        async with broker.open() as own:
            results.extend(await own.send_many(notes(20), unique=lambda note: note.number))

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(race)
    found = await take(transport, 20)
    assert sorted(numbers(found)) == list(range(20))
    assert sorted(filter(None, results)) == sorted(each.message_id for each in found)
    await assert_counts(transport, in_flight=20)


async def test_a_value_is_free_again_after_its_time(with_state, transport):
    options = {"unique": "a\0'", "unique_for": 0.5, "delay": 600}
    began = trio.current_time()
    assert await transport.send(Note(1), **options)
    sent = trio.current_time()
    while True:
        asked = trio.current_time()
        if await transport.send(Note(2), **options):
            break
        assert asked < sent + 0.51
        await trio.sleep(0.05)
    assert trio.current_time() >= began + 0.49
    await assert_counts(transport, delayed=2)


async def test_each_ask_gets_its_own_reply_or_its_error(with_state, broker, endpoint):
    worker, answers = Worker(endpoint, retry=RetryPolicy(max_retries=0)), {}

    @worker.handler(concurrency=5)
    async def double(note: Note):
        return Order(2 * note.number // (note.number != 13))

    async def ask(sender, number):
        try:
            answers[number] = (await sender.ask(Note(number), reply=Order)).id
        except AskError as error:
            answers[number] = str(error)

    def blocking():
        with Producer(endpoint) as producer:
            answers[50] = producer.ask(Note(50), reply=Order).id
        asyncio.run(ask(AsyncProducer(endpoint), 51))

    async with started(worker) as handle, AsyncProducer(endpoint) as producer:
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(ask, producer if number % 2 else handle, number)
        await trio.to_thread.run_sync(blocking)
        with pytest.raises(TimeoutError):
            await producer.ask(Note(0), timeout=0.05, delay=600)
    assert "parked: ZeroDivisionError" in answers.pop(13)
    assert answers == {number: 2 * number for number in range(52) if number != 13}


@pytest.mark.parametrize("type", [None, "Note"])
async def test_a_pause_holds_across_restarts_until_it_is_resumed(
    with_state, endpoint, transport, type
):
    worker, seen = Worker(endpoint), []

    @worker.handler
    async def note(note: Note):
        seen.append(note)

    @worker.handler
    async def ship(order: Order):
        seen.append(order)

    async with started(worker, poll_interval=0.01) as handle:
        assert await transport.pause(type) == await transport.paused() != Paused()
        await until(lambda: handle.health().state is HealthState.PAUSED)
        await transport.send_many([*notes(5), Order(1)])
    async with started(worker, poll_interval=0.01) as handle:
        await until(lambda: handle.health().state is HealthState.PAUSED and (seen or not type))
        await assert_counts(transport, ready=5 if type else 6)
        assert (seen, handle.health().ready) == ([Order(1)] if type else [], True)
        assert await transport.resume(type) == Paused()
        await until(lambda: len(seen) == 6)
    assert [each for each in seen if each != Order(1)] == notes(5)


async def test_workers_share_a_schedule(with_state, endpoint):
    worker, seen = Worker(endpoint), []

    @worker.schedule("* * * * * *")
    def tick(due):
        return Note(int(due.timestamp()))

    @worker.handler
    async def note(note: Note):
        seen.append(note.number)

    async with started(worker), started(worker), started(worker):
        await until(lambda: len(seen) >= 2)
    assert sorted(seen) == list(range(min(seen), min(seen) + len(seen)))
