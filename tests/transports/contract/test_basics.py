"""What every transport does, whatever its broker."""

from collections import Counter
from types import MappingProxyType

import pytest
import trio
import trio.testing

from nexus_trio import (
    ConfigurationError,
    Failure,
    MapMessageRouter,
    MessageError,
    Outgoing,
    ReceiverActor,
    ReceiverActorConfig,
    RetryPolicy,
    Route,
    open_actor_system,
)
from tests.support.brokers import (
    PLENTY,
    Note,
    assert_counts,
    assert_nothing_comes,
    first_batch,
    needs,
    notes,
    numbers,
    take,
)

ODD_TEXT = "'; DROP TABLE x; -- \"\\ \r\n\0\x1b[31m %s {} é 🦉"


async def park(transport, messages, **options):
    await transport.send_many(messages, **options)
    taken = await take(transport, len(messages))
    assert not await transport.reject([Failure(delivery, "no") for delivery in taken])


# Sending


async def test_the_suite_runs_on_the_brokers_kind_of_time(clock, broker):
    virtual = isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
    assert virtual == broker.virtual_time


async def test_a_message_arrives_as_it_was_sent(clock, transport):
    await transport.send(Note(1, ODD_TEXT))
    [delivery] = await take(transport, 1)
    assert transport.serializer.decode(delivery.body, delivery.headers) == Note(1, ODD_TEXT)
    assert (delivery.key, delivery.attempts, delivery.suspect) == (None, 0, False)


async def test_each_of_many_arrives_once(clock, transport):
    await transport.send_many([])
    await transport.send_many(iter(notes(300)))
    assert sorted(numbers(await take(transport, 300))) == list(range(300))
    await assert_nothing_comes(transport)


@pytest.mark.parametrize(
    ("key", "raw"), [(ODD_TEXT, ODD_TEXT.encode()), (b"\xff\0", b"\xff\0"), (0, b"0"), ("", b"")]
)
async def test_a_key_arrives_as_bytes(clock, transport, key, raw):
    await transport.send(Note(1), key=key)
    assert [delivery.key for delivery in await take(transport, 1)] == [raw]


async def test_headers_stay_text(clock, transport):
    headers = {"odd": ODD_TEXT, "näme '\"": "", "number": "007"}
    await transport.send(Note(1), headers=headers)
    [delivery] = await take(transport, 1)
    assert {name: delivery.headers[name] for name in headers} == headers


@pytest.mark.parametrize("body", [b"", b"\xff\0\xfe", None])
async def test_any_body_and_any_mapping_of_headers_can_be_published(clock, transport, body):
    await transport.publish([Outgoing(body, MappingProxyType({"type": "Raw"}), b"k")])
    [delivery] = await take(transport, 1)
    assert (delivery.body, delivery.headers["type"]) == (body, "Raw")


@pytest.mark.parametrize("bad", [Note(2, "x" * 1024), object()], ids=["large", "unencodable"])
async def test_one_bad_message_keeps_its_whole_batch_from_being_sent(clock, broker, bad):
    async with broker.open(max_message_size="1K") as transport:
        with pytest.raises(MessageError if isinstance(bad, Note) else ConfigurationError):
            await transport.send_many([Note(1), bad])
        await assert_nothing_comes(transport)
        await transport.publish([Outgoing(b"x" * 1024, {})])
        assert len((await take(transport, 1))[0].body) == 1024


async def test_a_delayed_message_waits_and_joins_its_key_when_due(clock, broker, transport):
    needs(broker, "has_delays")
    await transport.send(Note(9), key="a", delay=3600)
    await transport.send(Note(1), key="a")
    start = trio.current_time()
    await transport.send(Note(2), key="a", delay=0.2)
    await transport.ack(first := await take(transport, 1))
    await transport.ack(second := await take(transport, 1))
    assert trio.current_time() - start >= 0.19
    assert numbers(first + second) == [1, 2]
    await assert_counts(transport, delayed=1)


async def test_a_due_message_goes_before_one_requeued_later(clock, broker, transport):
    needs(broker, "has_delays")
    await park(transport, [Note(2)], key="a")
    await transport.send(Note(1), key="a", delay=0.01)
    await trio.sleep(0.02)
    await transport.requeue_failed(None)
    assert numbers(await take(transport, 2)) == [1, 2]


@pytest.mark.parametrize("delay", ["1", float("nan"), float("inf")])
async def test_an_impossible_delay_is_refused(clock, transport, delay):
    with pytest.raises(ConfigurationError, match="delay"):
        await transport.send(Note(1), delay=delay)


# Fetching


@pytest.mark.parametrize("key", [None, "a"])
async def test_a_fetch_keeps_to_its_count(clock, transport, key):
    await transport.send_many(notes(10), key=key)
    assert not await transport.get(0, PLENTY)
    assert 1 <= len(await first_batch(transport, 3, PLENTY)) <= 3


@pytest.mark.parametrize("key", [None, "a"])
async def test_a_fetch_ends_once_its_bytes_are_reached(clock, transport, key):
    await transport.send_many([Note(n, "x" * 1000) for n in range(10)], key=key)
    assert not await transport.get(10, 0)
    await transport.ack(batch := await first_batch(transport, 10, 2500))
    assert len(batch) <= 3
    assert len(await first_batch(transport, 10, 1)) == 1  # or a large message would never come


async def test_cancelled_fetches_lose_nothing(clock, transport):
    await transport.send_many(notes(60))
    taken, cancelled = [], 0

    async def cancel(scope, steps):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    for steps in range(40):
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                if not steps:
                    scope.cancel()
                nursery.start_soon(cancel, scope, steps % 8)
                taken += await transport.get(1, PLENTY)
        cancelled += scope.cancelled_caught
    taken += await take(transport, 60 - len(taken))
    assert cancelled
    assert sorted(numbers(taken)) == list(range(60))
    assert not any(delivery.suspect for delivery in taken)


async def test_a_waiting_worker_gets_what_another_transport_sends(clock, broker, transport):
    async def send():
        await trio.sleep(0.03)
        async with broker.open() as producer:
            await producer.send(Note(1))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        assert numbers(await take(transport, 1)) == [1]


async def test_two_workers_never_hold_the_same_message(clock, broker, transport):
    needs(broker, "shares_work")
    await transport.send_many(notes(20))
    async with broker.open() as other:
        taken = await take(transport, 10) + await take(other, 10)
        assert sorted(numbers(taken)) == list(range(20))


# Keys


async def test_each_key_arrives_in_order(clock, transport):
    await transport.send_many(notes(90), key=lambda note: note.number % 3)
    seen = []
    while len(seen) < 90:
        await transport.ack(batch := await first_batch(transport, 7, PLENTY))
        seen += numbers(batch)
    for key in range(3):
        assert [number for number in seen if number % 3 == key] == list(range(key, 90, 3))


@pytest.mark.parametrize("parked", [False, True])
async def test_a_key_is_with_one_worker_until_settled(clock, broker, transport, parked):
    needs(broker, "orders_keys_across_workers", "shares_work")
    await transport.send_many(notes(2), key="a")
    [first] = await take(transport, 1)
    await transport.send(Note(7), key="b")
    async with broker.open() as other:
        assert numbers(await take(other, 1)) == [7]
        await assert_nothing_comes(other)
        await (transport.reject([Failure(first, "no")]) if parked else transport.ack([first]))
        assert numbers(await take(other, 1)) == [1]


async def test_a_key_keeps_its_order_when_its_holder_dies(clock, broker):
    needs(broker, "orders_keys_across_workers")
    async with broker.open() as doomed:
        await doomed.send_many(notes(6), key="a")
        await doomed.ack((await take(doomed, 4))[:1])
        await broker.die(doomed)
    async with broker.open() as heir:
        assert numbers(await take(heir, 5)) == [1, 2, 3, 4, 5]


# Settling


async def test_an_acked_message_never_comes_back(clock, broker):
    async with broker.open() as transport:
        await transport.send_many(notes(3))
        assert not await transport.ack(await take(transport, 3))
        await broker.die(transport)
    async with broker.open() as transport:
        await assert_nothing_comes(transport)
        await assert_counts(transport)


async def test_a_released_message_keeps_its_attempts_and_suspicion(clock, transport):
    await transport.send_many(notes(3))
    taken = await take(transport, 3)
    for number, delivery in zip(numbers(taken), taken, strict=True):
        delivery.attempts, delivery.suspect = number, number == 1
    assert not await transport.release(taken)
    again = await take(transport, 3)
    states = {n: (d.attempts, d.suspect) for n, d in zip(numbers(again), again, strict=True)}
    assert states == {0: (0, False), 1: (1, True), 2: (2, False)}


async def test_a_dead_holders_message_is_a_suspect_with_its_recorded_attempts(clock, broker):
    async with broker.open() as doomed:
        await doomed.send(Note(1))
        [delivery] = await take(doomed, 1)
        await doomed.record_attempts({delivery: 2})
        await broker.die(doomed)
    async with broker.open() as heir:
        [again] = await take(heir, 1)
        assert (numbers([again]), again.attempts, again.suspect) == ([1], 2, True)


async def test_a_renewed_message_stays_ours_past_its_first_lease(clock, broker):
    needs(broker, "has_timed_leases")
    async with broker.open(redeliver_timeout=1) as holder, broker.open() as other:
        await holder.send_many(notes(2))
        kept, neglected = await take(holder, 2)
        await trio.sleep(holder.lease)
        assert not await holder.renew([kept])  # late, but nobody has asked for it meanwhile
        assert numbers(await take(other, 1)) == numbers([neglected])
        assert not await holder.ack([kept])


@pytest.mark.parametrize("verb", ["ack", "reject", "release", "renew", "record_attempts"])
async def test_a_late_settlement_is_dropped(clock, broker, transport, verb):
    await transport.send(Note(1))
    [stale] = await take(transport, 1)
    await broker.lose_leases(transport)
    async with broker.open() as other:
        await take(other, 1)
        if verb == "record_attempts":
            await transport.record_attempts({stale: 5})
        else:
            item = Failure(stale, "no") if verb == "reject" else stale
            assert list(await getattr(transport, verb)([item])) == [stale]
        await assert_nothing_comes(transport)
    [again] = await take(transport, 1)
    assert (numbers([again]), again.attempts) == ([1], 0)
    assert await transport.list_failed() == []


async def test_statistics_count_each_state(clock, broker, transport):
    needs(broker, "counts_in_flight")
    await park(transport, notes(1))
    await transport.send_many(notes(5), key="a")
    await take(transport, 2)
    await assert_counts(transport, ready=3, in_flight=2, failed=1)


# Closing


@pytest.mark.parametrize("cancelled", [False, True])
async def test_closing_hands_back_what_is_held(clock, broker, cancelled):
    with trio.CancelScope() as scope:
        async with broker.open() as transport:
            await transport.send_many(notes(3), key="a")
            await take(transport, 3)
            if cancelled:
                scope.cancel()
    async with broker.open() as transport:
        again = await take(transport, 3)
        assert numbers(again) == [0, 1, 2]
        assert not any(delivery.suspect for delivery in again)


async def test_closing_leaves_other_workers_messages_alone(clock, broker, transport):
    needs(broker, "shares_work")
    await transport.send_many(notes(2))
    ours = await take(transport, 1)
    async with broker.open() as other:
        await take(other, 1)
    assert not await transport.ack(ours)


async def test_a_closed_transport_refuses_to_send(clock, broker):
    async with broker.open() as transport:
        pass
    with pytest.raises(trio.ClosedResourceError):
        await transport.send(Note(1))


# The failed store


async def test_a_parked_message_is_whole_and_requeues_with_no_attempts(clock, transport):
    await transport.send(Note(1), key="a", headers={"odd": ODD_TEXT})
    [delivery] = await take(transport, 1)
    delivery.attempts = 4
    assert not await transport.reject([Failure(delivery, ODD_TEXT, "line 1\nline 2")])
    await assert_nothing_comes(transport)
    [failed] = await transport.list_failed()
    assert (failed.error, failed.traceback, failed.attempts) == (ODD_TEXT, "line 1\nline 2", 4)

    assert await transport.requeue_failed([failed.id]) == 1
    [again] = await take(transport, 1)
    for copy in (failed, again):
        assert (copy.body, copy.key, copy.headers["odd"]) == (delivery.body, b"a", ODD_TEXT)
    assert (again.attempts, again.suspect) == (0, False)
    assert await transport.list_failed() == []


async def test_a_parked_message_keeps_the_id_that_the_log_gave_it(clock, transport):
    await transport.send_many(notes(3), key="a")
    *fine, bad = await take(transport, 3)
    await transport.ack(fine)
    await transport.reject([Failure(bad, "no")])
    assert [message.id for message in await transport.list_failed()] == [str(bad.id)]


async def test_ids_choose_among_the_parked(clock, transport):
    await park(transport, notes(3), key="a")
    first, second, third = [message.id for message in await transport.list_failed()]
    assert numbers(await transport.list_failed([third, first, ODD_TEXT, "9" * 30])) == [0, 2]
    assert await transport.list_failed(["0" + first]) == []
    assert await transport.remove_failed([]) == 0
    with pytest.raises(TypeError, match="list of ids"):
        await transport.remove_failed(first)
    assert await transport.remove_failed([second]) == 1
    assert await transport.requeue_failed([second]) == 0
    assert numbers(await transport.list_failed()) == [0, 2]
    await assert_nothing_comes(transport)


@pytest.mark.parametrize(("count", "size"), [(1500, 0), (20, 900_000)])
async def test_a_large_failed_store_comes_in_pages(clock, transport, count, size):
    await park(transport, [Note(n, "x" * size) for n in range(count)], key="a")
    async with transport.open_failed() as store:
        pages = [numbers(page) async for page in store]
    assert len(pages) > 1
    assert [number for page in pages for number in page] == list(range(count))


async def test_requeueing_ends_even_if_the_message_is_parked_again(clock, transport):
    await park(transport, notes(1))
    async with transport.open_failed() as store:
        page = await store.next_page()
        assert await store.requeue(page) == 1
        await transport.reject([Failure(d, "again") for d in await take(transport, 1)])
        assert await store.requeue(page) == 0
        assert not await store.next_page()


# With a receiver


async def test_a_receiver_handles_retries_and_parks(clock, broker, transport):
    async with broker.open() as producer:
        await producer.send_many(notes(30), key=lambda note: note.number % 3)
        await producer.publish([Outgoing(b"{", {"type": "Note"})])
    tries, handled = Counter(), []

    async def handle(ctx):
        async for note in ctx:
            tries[note.number] += 1
            if note.number == 5 or (note.number == 3 and tries[3] == 1):
                ctx.fail(ValueError("no"))
            else:
                handled.append(note.number)

    config = ReceiverActorConfig(poll_interval=0.01, retry=RetryPolicy(max_retries=1, delay=0.01))
    async with open_actor_system() as system:
        router = MapMessageRouter(Route(Note, system.spawn(handle)))
        system.spawn(ReceiverActor(transport, router, config))
        await assert_counts(transport, failed=2)
    for key in range(3):
        assert [n for n in handled if n % 3 == key] == [n for n in range(key, 30, 3) if n != 5]
    assert (tries[3], tries[5]) == (2, 2)


async def test_a_message_over_the_receivers_size_limit_is_parked_whole(clock, broker):
    async with broker.open() as producer:
        await producer.send(Note(1, "x" * 2000))

    async def handle(ctx):
        async for _ in ctx:
            pass

    async with broker.open(max_message_size="1K") as transport, open_actor_system() as system:
        router = MapMessageRouter(Route(Note, system.spawn(handle)))
        system.spawn(ReceiverActor(transport, router))
        await assert_counts(transport, failed=1)
        [failed] = await transport.list_failed()
    assert "max_message_size" in failed.error
    assert numbers([failed]) == [1]


async def test_a_subscription_has_a_name_that_lasts_and_that_no_other_has(kind, broker, request):
    if kind.virtual_time:
        pytest.skip("a queue in memory has no name")
    place = request.getfixturevalue(kind.fixture)
    if kind.fixture == "tmp_path":
        (place := place / "other").mkdir()
    other = kind(place)
    async with broker.open() as first, broker.open() as again, other.open() as second:
        assert first.subscriptions == again.subscriptions != []
        assert set(first.subscriptions).isdisjoint(second.subscriptions)
