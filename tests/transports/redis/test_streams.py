"""What is in Redis: entries, consumers, groups and the failed stream."""

import json

import msgspec
import pytest
import trio

from nexus_trio import Failure, TransportError, open_transport
from nexus_trio.transports.redis import waiter
from tests.support.brokers import (
    PLENTY,
    SERIALIZER,
    Note,
    assert_counts,
    assert_nothing_comes,
    notes,
    numbers,
    take,
)
from tests.support.workers import until

BARE = rb'{"body":"{\"number\":1,\"text\":\"caf\\u00e9\"}","headers":{"type":"Note"}}'
WRAPPED = b's:%d:"%s";' % (len(BARE), BARE)
HANDED_BACK = b"nexus-trio:handed-back"


def other_group(broker):
    return open_transport(f"{broker.dsn}-too", SERIALIZER)


def consumers(broker):
    return [info[1] for info in broker.call("XINFO", "CONSUMERS", broker.stream, broker.group)]


def fields(broker, suffix=""):
    return [entry[1] for entry in broker.call("XRANGE", broker.stream + suffix, "-", "+")]


# Entries


async def test_both_of_symfonys_forms_are_read_and_the_bare_one_is_written(broker, transport):
    for raw in (BARE, WRAPPED, b'{"body":"O:36:","headers":[]}'):
        broker.call("XADD", broker.stream, "*", "message", raw)
    *both, php = await take(transport, 3)
    assert [SERIALIZER.decode(d.body, d.headers) for d in both] == [Note(1, "café")] * 2
    assert (php.body, php.headers) == (b"O:36:", {})
    await transport.send(Note(2))
    name, raw = fields(broker)[-1]
    assert (name, json.loads(raw)["body"]) == (b"message", '{"number":2,"text":""}')


@pytest.mark.parametrize("bad", [[b"message", b"\xff{"], [b"other", b"1", b"more", b"2"]])
async def test_an_unreadable_entry_is_parked_whole_and_its_neighbours_go_on(broker, transport, bad):
    id = broker.call("XADD", broker.stream, "*", *bad)
    await transport.send(Note(1))
    await transport.ack(await take(transport, 1))
    [parked] = await transport.list_failed()
    assert (parked.id, 'no field "message"' in parked.error) == (id.decode(), True)
    assert await transport.requeue_failed(None) == 1
    assert fields(broker) == [[*bad, b"first_id", id]]


async def test_an_entry_may_have_its_body_and_headers_as_fields(broker, transport):
    headers = '{"type": "Note", "X-Nexus-Key": "a"}'
    for fields in (
        ["headers", headers, "body", '{"number": 1}'],
        ["body", b"\0\xff", "headers", headers],
        ["body", "alone"],
        ["body", "bad headers", "headers", b"[1\0"],
        ["body", "ignored", "message", BARE],
    ):
        broker.call("XADD", broker.stream, "*", *fields)
    [first] = await transport.get(1, PLENTY)
    assert (numbers([first]), first.key) == ([1], b"a")
    alone, bad, both = await take(transport, 3)  # the second waits for its key
    assert [(d.body, d.headers) for d in (alone, bad)] == [(b"alone", {}), (b"bad headers", {})]
    assert numbers([both]) == [1]
    await transport.ack([first])
    await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
    [parked] = await transport.list_failed()
    await transport.requeue_failed(None)
    [again] = await take(transport, 1)
    assert {(each.body, each.key) for each in (parked, again)} == {(b"\0\xff", b"a")}


async def test_foreign_entries_have_ids_that_no_other_message_has(broker):
    ids = []
    for stream in (broker.stream, f"{broker.stream}-b"):
        for entry in ("1-0", "2-0"):
            broker.call("XADD", stream, entry, "message", BARE, "first_id", "the producer's")
        async with open_transport(broker.dsn.replace(broker.stream, stream), SERIALIZER) as ours:
            taken = await take(ours, 2)
            await ours.reject([Failure(d, "no") for d in taken])
            await ours.requeue_failed(None)
            assert [d.message_id for d in await take(ours, 2)] == [d.message_id for d in taken]
            ids += [d.message_id for d in taken]
    assert ids == [f"{broker.stream}{end}" for end in ("-1-0", "-2-0", "-b-1-0", "-b-2-0")]


@pytest.mark.parametrize("message", [[b"message", BARE], []])
async def test_an_entry_with_5000_fields_is_parked_whole(broker, transport, message):
    extra = [b"%d" % number for number in range(10_000)]
    id = broker.call("XADD", broker.stream, "*", *extra, *message).decode()
    for _ in range(2):
        await transport.reject([Failure(d, "no") for d in await transport.get(1, PLENTY)])
        [parked] = await transport.list_failed()
        assert parked.message_id == f"{broker.stream}-{id}"
        assert await transport.requeue_failed(None) == 1
    [[*kept, name, packed, _, _]] = fields(broker)
    assert (kept, name) == (message, b"packed_fields")
    assert msgspec.msgpack.decode(packed) == [each.decode() for each in extra]


async def test_delayed_messages_keep_their_order_and_their_duplicates(transport):
    sent = [number // 2 for number in range(2400, 0, -1)]
    await transport.send_many(map(Note, sent), delay=0.01)
    await assert_counts(transport, ready=2400)
    await transport.send(Note(-1))
    assert numbers(await take(transport, 2401)) == [*sent, -1]


async def test_a_jump_in_size_does_not_overshoot_the_bytes(transport):
    await transport.send_many([Note(0), *(Note(n, "x" * 5000) for n in range(1, 6))])
    assert numbers(await transport.get(10, 4000)) == [0, 1]
    rest = await take(transport, 4)
    assert (numbers(rest), any(d.suspect for d in rest)) == ([2, 3, 4, 5], False)


@pytest.mark.parametrize("handed_back", [False, True])
async def test_a_fetch_stops_if_another_as_large_would_not_fit(transport, handed_back):
    await transport.send_many([Note(n, "x" * 5000) for n in range(3)])
    if handed_back:
        await transport.release(await take(transport, 3))
    assert numbers(await transport.get(10, 6000)) == [0]


async def test_entries_are_kept_or_capped_on_request(broker):
    async with broker.open(delete_after_ack="false", stream_max_entries=200) as transport:
        await transport.send_many(notes(50))
        await transport.ack(await take(transport, 50))
        assert len(fields(broker)) == 50
        await transport.send_many(notes(1000))
        assert 200 <= len(fields(broker)) < 400


# Consumers


async def test_all_of_a_dead_workers_entries_are_taken_over_and_no_name_is_left(broker):
    async with broker.open() as heir:
        async with broker.open() as doomed:
            await doomed.send_many(notes(101))
            await take(doomed, 100)
            await broker.lose_leases(doomed)
        taken = await heir.get(200, PLENTY)
        assert numbers(taken) == list(range(101))
        assert [d.suspect for d in taken] == [True] * 100 + [False]
        assert set(consumers(broker)) - {HANDED_BACK} == {heir.session.name.encode()}
        await heir.ack(taken)
    assert (consumers(broker), fields(broker)) == ([], [])


async def test_a_php_workers_entry_is_left_alone_for_an_hour(broker, transport):
    await transport.send(Note(1))
    broker.call("XREADGROUP", "GROUP", broker.group, "php", "STREAMS", broker.stream, ">")
    [[id, *_]] = broker.pending()
    broker.call("XCLAIM", broker.stream, broker.group, "php", 0, id, "IDLE", 3_500_000)
    await assert_nothing_comes(transport)
    broker.call("XCLAIM", broker.stream, broker.group, "php", 0, id, "IDLE", 3_600_000)
    [delivery] = await take(transport, 1)
    assert (delivery.attempts, delivery.suspect) == (0, True)
    assert b"php" in consumers(broker)


@pytest.mark.parametrize("news", ["sent", "due", "handed back", "expired"])
async def test_a_wait_lasts_until_there_is_news(broker, transport, news):
    async with broker.open() as other:
        await other.send(Note(1))
        held = await take(other, 1)
        with trio.move_on_after(0.15) as quiet:
            await transport.wait(0.01)
        assert quiet.cancelled_caught
        if news == "handed back":
            await other.release(held)
        elif news == "expired":
            await broker.lose_leases(other)
        else:
            await other.send(Note(1), delay=0.05 * (news == "due"))
        with trio.fail_after(20):
            await transport.wait(0.01)
        assert numbers(await transport.get(5, PLENTY)) == [1]


@pytest.mark.parametrize(("holds_one", "milliseconds"), [(True, 20), (False, 60)])
async def test_only_an_idle_worker_polls_less_often(
    transport, monkeypatch, holds_one, milliseconds
):
    async def note_and_run(script, *args, **options):
        pauses.extend(args[:1] if script == "peek" else [])
        return await run(script, *args, **options)

    monkeypatch.setattr(waiter, "_IDLE_SECONDS", 0.01)
    await transport.send(Note(1))
    held = await take(transport, 1)
    if not holds_one:
        await transport.ack(held)
    pauses, run = [], transport.session.link.run
    transport.session.link.run = note_and_run
    async with trio.open_nursery() as nursery:
        nursery.start_soon(transport.wait, 0.02)
        await until(lambda: len(pauses) >= 3)
        nursery.cancel_scope.cancel()
    assert pauses[1:3] == [milliseconds] * 2


async def test_a_deleted_stream_is_set_up_again(broker, transport):
    await transport.send(Note(1))
    stale = await take(transport, 1)
    broker.call("DEL", broker.stream)
    assert await transport.ack(stale) == stale
    broker.call("XADD", broker.stream, "*", "message", BARE)
    assert numbers(await take(transport, 1)) == [1]


async def test_without_auto_setup_a_missing_group_is_an_error(broker):
    async with broker.open(auto_setup="false") as transport:
        with pytest.raises(TransportError, match="auto_setup is off"):
            await transport.prepare()


# Groups


async def test_counting_and_sending_without_a_group_make_none(broker):
    async with open_transport(broker.dsn.rpartition("/")[0], SERIALIZER) as producer:
        await producer.send(Note(1))
        await assert_counts(producer, ready=1)
    assert broker.call("XINFO", "GROUPS", broker.stream) == []


async def test_an_entry_stays_until_every_group_has_acked_it(broker, transport):
    async with other_group(broker) as other:
        await other.prepare()
        await transport.send_many(notes(5))
        await transport.ack(await take(transport, 5))
        assert len(fields(broker)) == 5
        first, slow, *rest = await take(other, 4)
        await other.ack([first, *rest])
        assert len(fields(broker)) == 4
        await other.ack([slow, *await take(other, 1)])
        assert fields(broker) == []


async def test_a_failure_and_its_requeueing_concern_one_group(broker, transport):
    async with other_group(broker) as other:
        await other.prepare()
        await transport.send(Note(1))
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        await other.ack(await take(other, 1))
        await assert_counts(other)
        assert await other.remove_failed(None) == 0
        for verb in ("release", "ack"):
            assert await transport.requeue_failed(None) == 1
            await assert_counts(transport, ready=1)
            assert not await getattr(transport, verb)(await take(transport, 1))
            if verb == "release":
                await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
        await assert_nothing_comes(other)
        await assert_counts(transport)


@pytest.mark.parametrize("read", [50, 20_100])
async def test_the_count_is_exact_among_kept_and_deleted_entries(broker, read):
    async with broker.open(delete_after_ack="false") as transport:
        await transport.send_many(notes(read + 2500))
        await transport.ack(await take(transport, read))
        [[newest, _]] = broker.call("XREVRANGE", broker.stream, "+", "-", "COUNT", 1)
        broker.call("XDEL", broker.stream, newest)
        await assert_counts(transport, ready=2499)


# The failed stream

FROZEN = [
    b"failed_format", b"1", b"failed_group", b"workers", b"failed_id", b"5-1",
    b"failed_error", b"ValueError: no", b"failed_traceback", b"line 1", b"failed_attempts", b"4",
    b"message", WRAPPED,
]  # fmt: skip


async def test_a_failed_entry_is_written_in_format_1(broker, transport):
    broker.call("XADD", broker.stream, "5-1", "message", WRAPPED)
    [delivery] = await take(transport, 1)
    delivery.attempts = 4
    await transport.reject([Failure(delivery, "ValueError: no", "line 1")])
    assert (fields(broker, "__failed"), fields(broker)) == ([FROZEN], [])


async def test_format_1_is_read_and_a_newer_one_is_refused(broker, transport):
    broker.call("XADD", f"{broker.stream}__failed", "7000-0", *FROZEN)
    [parked] = await transport.list_failed()
    assert (parked.id, parked.attempts, parked.failed_at, parked.type) == ("5-1", 4, 7, "Note")
    broker.call("XADD", f"{broker.stream}__failed", "*", "failed_format", "2", *FROZEN[2:])
    with pytest.raises(TransportError, match="newer version"):
        await transport.list_failed()


async def test_a_message_that_cannot_be_parked_stays_pending(broker, transport):
    broker.call("SET", f"{broker.stream}__failed", "in the way")
    broker.call("XADD", broker.stream, "*", "message", "unreadable")
    await transport.send(Note(1))
    failures = [Failure(delivery, "no") for delivery in await take(transport, 1)]
    with pytest.raises(TransportError, match="WRONGTYPE"):
        await transport.reject(failures)
    assert len(broker.pending()) == len(fields(broker)) == 2
    broker.call("DEL", f"{broker.stream}__failed")
    assert not await transport.reject(failures)


@pytest.mark.parametrize("meanwhile", ["nothing", "renew", "record_attempts"])
async def test_a_message_trimmed_while_in_hand_is_still_parked(broker, transport, meanwhile):
    await transport.send(Note(1), key="a")
    [delivery] = await take(transport, 1)
    broker.call("XTRIM", broker.stream, "MAXLEN", 0)
    for _ in range(2):
        if meanwhile == "renew":
            assert not await transport.renew([delivery])
        elif meanwhile == "record_attempts":
            await transport.record_attempts({delivery: 1})
    assert not await transport.reject([Failure(delivery, "no")])
    [parked] = await transport.list_failed()
    assert (parked.body, parked.key, parked.message_id) == (
        delivery.body,
        b"a",
        delivery.message_id,
    )


async def test_a_trimmed_message_that_was_renewed_keeps_its_key_and_outlives_its_worker(broker):
    async with broker.open() as heir, broker.open() as doomed:
        await doomed.send(Note(1), key="a")
        [held] = await take(doomed, 1)
        await doomed.record_attempts({held: 2})
        broker.call("XTRIM", broker.stream, "MAXLEN", 0)
        await doomed.send(Note(2), key="a")
        assert not await doomed.renew([held])
        await assert_nothing_comes(heir)
        await broker.lose_leases(doomed)
        taken = await take(heir, 2)
        assert (numbers(taken), taken[0].attempts) == ([1, 2], 2)
