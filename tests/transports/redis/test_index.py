"""The index of waiting entries: its cost, and its repair when others change what it lists."""

import json

import pytest
import trio

from nexus_trio import Failure, Outgoing, TransportError, open_transport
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

DAY = 86_400
PARTS = ["records", "lines", "ready", "deferred", "held", "index"]


async def defer(transport, deliveries, delay=DAY):
    for delivery in deliveries:
        delivery.delay = delay
    assert not await transport.defer(deliveries)


async def drain(transport, count):
    seen = []
    while len(seen) < count:
        taken = await take(transport, 1)
        assert not await transport.ack(taken)
        seen += numbers(taken)
    return seen


def ids(broker):
    return [entry[0] for entry in broker.call("XRANGE", broker.stream, "-", "+")]


def finish_as_php(broker, *ids):
    broker.call("XCLAIM", broker.stream, broker.group, "php", 0, *ids)
    broker.call("XACK", broker.stream, broker.group, *ids)
    broker.call("XDEL", broker.stream, *ids)
    broker.call("XGROUP", "DELCONSUMER", broker.stream, broker.group, "php")


# Cost


async def test_a_fetch_does_the_same_work_however_much_waits(own_broker):
    async def add_waiting(count, name):
        await transport.send_many(notes(count), key=lambda note: f"{name}{note.number // 2}")
        for _ in range(count // 500):
            await defer(transport, await take(transport, 250))
        await transport.publish([Outgoing(b"", {"type": "Slow"})] * count)
        for _ in range(5):
            assert not await transport.get(10, PLENTY, {"Slow"})

    async def commands_for_a_fetch():
        await transport.send_many(notes(10))
        own_broker.call("CONFIG", "RESETSTAT")
        batch = await transport.get(100, PLENTY, {"Slow"})
        await transport.ack(batch)
        assert len(batch) == 10
        stats = own_broker.call("INFO", "stats").decode()
        return int(stats.partition("total_commands_processed:")[2].split()[0])

    async with own_broker.open() as transport:
        await add_waiting(500, "few")
        few = min([await commands_for_a_fetch() for _ in range(5)])
        await transport.ack(await take(transport, 500))
        await add_waiting(5000, "many")
        assert min([await commands_for_a_fetch() for _ in range(5)]) == few < 100
        await assert_counts(transport, delayed=2750, ready=7750)


async def test_a_long_line_leaves_room_in_a_fetch_until_the_rest_has_been_seen(transport):
    await transport.send_many(notes(5000), key="busy")
    await transport.send(Note(-1), key="other")
    first = await transport.get(10, PLENTY)
    assert numbers(first) == [0]
    assert numbers(await transport.get(9, PLENTY)) == [-1]
    await transport.ack(first)
    assert numbers(await transport.get(9, PLENTY)) == list(range(1, 10))


async def test_a_fetch_looks_further_ahead_only_while_it_finds_nothing(broker, transport):
    async def indexed_by_a_fetch():
        before = broker.call("HLEN", broker.key("records"))
        assert not await transport.get(10, PLENTY, {"Note"})
        return broker.call("HLEN", broker.key("records")) - before

    await transport.send_many(notes(8000))
    steps = [await indexed_by_a_fetch() for _ in range(6)]
    assert steps[0] < 300
    assert all(2000 <= step < 2300 for step in steps[-2:])
    await take(transport, 1)
    assert await indexed_by_a_fetch() == steps[0]


async def test_every_one_of_many_types_has_its_turn(transport):
    await transport.publish([Outgoing(b"", {"type": f"T{n}"}) for n in range(300)])
    await transport.release(await take(transport, 300))
    seen = set()
    with trio.fail_after(30):
        while len(seen) < 300:
            await transport.release(batch := await transport.get(300, PLENTY))
            seen |= {delivery.headers["type"] for delivery in batch}


async def test_cancelled_waits_open_no_connection(own_broker):
    def connections():
        stats = own_broker.call("INFO", "stats").decode()
        return int(stats.partition("total_connections_received:")[2].split()[0])

    async with own_broker.open() as transport:
        await transport.prepare()
        before = connections()
        for number in range(100):
            with trio.move_on_after(number % 10 / 5000):
                await transport.wait(1, {f"T{number}"})
        assert connections() - before <= 2  # this test's own, and the one for blocking


# Turns


@pytest.mark.parametrize("is_indexed", [False, True])
async def test_a_retry_goes_between_what_was_sent_before_and_after_it_fell_due(
    transport, is_indexed
):
    await transport.send_many(notes(3))
    await defer(transport, await take(transport, 1), 0.05)
    await assert_counts(transport, ready=3)
    await trio.sleep(0.01)  # ids count in milliseconds
    await transport.send_many(map(Note, range(3, 6)))
    if is_indexed:
        assert not await transport.get(1, PLENTY, {"Note"})
    seen = await drain(transport, 6)
    assert seen.index(0) in (2, 3)  # a fetch must read one later entry to know that it is time


async def test_a_message_released_with_a_delay_keeps_its_turn(transport):
    await transport.send_many(notes(3))
    taken = await take(transport, 2)
    taken[0].delay = DAY
    await transport.release(taken)
    assert await drain(transport, 3) == [0, 1, 2]


# Keys


async def test_a_key_is_the_same_however_its_json_is_spelled(broker, transport):
    await transport.send(Note(0), key="é/")
    raw = json.dumps({"headers": {"type": "Note", "X-Nexus-Key": "é/"}, "body": '{"number":1}'})
    raw = raw.replace("/", "\\/")
    broker.call("XADD", broker.stream, "*", "message", f's:{len(raw)}:"{raw}";')
    await transport.send(Note(2, '"X-Nexus-Key":"é/"'))
    first = await take(transport, 1)
    assert numbers(await transport.get(10, PLENTY)) == [2]
    await transport.ack(first)
    assert numbers(await take(transport, 1)) == [1]


async def test_a_frozen_holder_loses_a_keys_later_messages_with_its_first(broker, transport):
    await transport.send_many(notes(30), key="a")
    held = await take(transport, 30)
    name = transport.session.name
    broker.call("XCLAIM", broker.stream, broker.group, name, 0, held[0].id, "JUSTID", "TIME", 1)
    async with broker.open() as other:
        assert numbers(await take(other, 1)) == [0]
        assert await transport.renew(held) == held


async def test_groups_keep_their_orders_and_retries_apart(broker, transport):
    async with open_transport(f"{broker.dsn}-too", SERIALIZER) as other:
        await other.prepare()
        await transport.send_many(notes(2), key="a")
        await defer(transport, await take(transport, 1), 0.3)
        assert await drain(other, 2) == [0, 1]
        assert await drain(transport, 2) == [0, 1]
        await assert_nothing_comes(other)
    assert ids(broker) == []


# Clean-up


async def test_a_retry_keeps_only_itself_in_a_stream_that_groups_share(broker, transport):
    async with open_transport(f"{broker.dsn}-too", SERIALIZER) as other:
        await other.prepare()
        await transport.send_many(notes(50))
        retry, *rest = await take(transport, 50)
        await defer(transport, [retry])
        await transport.ack(rest)
        assert len(ids(broker)) == 50
        await other.ack(await take(other, 49))
        assert len(ids(broker)) == 2
        await other.ack(await take(other, 1))
    assert ids(broker) == [retry.id.encode()]


async def test_a_retry_outlives_the_cap_on_the_stream_and_keeps_its_place(broker):
    async with broker.open(stream_max_entries=100, delete_after_ack="false") as transport:
        broker.call("XADD", broker.key("requeued"), "*", "message", '{"body":"unread"}')
        await transport.send(Note(0), key="a")
        [retry] = await take(transport, 1)
        broker.call("XGROUP", "CREATE", broker.key("requeued"), broker.group, 0)
        retry.attempts = 2
        await defer(transport, [retry], 0.5)
        await transport.send_many(notes(500), key="a")
        assert retry.id.encode() not in ids(broker)
        unread, again = await take(transport, 2)
        assert (unread.body, again.body, again.attempts) == (b"unread", retry.body, 2)
        assert again.message_id == retry.message_id


async def test_a_message_trimmed_while_in_hand_can_still_be_deferred(broker):
    async with broker.open() as transport:
        id = broker.call("XADD", broker.stream, "*", "message", '{"body":"1"}').decode()
        taken = await take(transport, 1)
        broker.call("XTRIM", broker.stream, "MAXLEN", 0)
        await defer(transport, taken, 0.01)
        [again] = await take(transport, 1)
        assert (again.body, again.sent_at) == (b"1", taken[0].sent_at)
        assert again.message_id == f"{broker.stream}-{id}"
        await transport.ack([again])
    assert broker.leftovers() == []


# Repair


@pytest.mark.parametrize("state", ["held", "queued", "deferred"])
@pytest.mark.parametrize("fate", ["deleted", "finished by PHP"])
async def test_a_key_goes_on_when_its_first_entry_vanishes(broker, state, fate):
    async with broker.open() as first, broker.open() as second:
        await first.send_many(notes(4), key="a")
        taken = await take(first, 1)
        await assert_nothing_comes(second)
        if state == "queued":
            await first.release(taken)
        elif state == "deferred":
            await defer(first, taken, 0.2 if fate == "deleted" else DAY)
        gone = ids(broker)[0:3:2]
        if fate == "deleted":
            broker.call("XDEL", broker.stream, *gone)
            if state == "held":
                await broker.lose_leases(first)
        else:
            finish_as_php(broker, *gone)
        assert await drain(second, 2) == [1, 3]
    assert broker.leftovers() == []


async def test_a_key_waits_while_php_has_its_first_entry(broker, transport):
    await transport.send_many(notes(2), key="a")
    await transport.release(await take(transport, 2))
    broker.call("XCLAIM", broker.stream, broker.group, "php", 0, ids(broker)[0])
    await assert_nothing_comes(transport)
    await assert_counts(transport, ready=1, in_flight=1)
    finish_as_php(broker, ids(broker)[0])
    assert numbers(await take(transport, 1)) == [1]


async def test_the_index_goes_when_others_have_drained_the_queue(broker, transport):
    await transport.send_many(notes(3), key="a")
    await defer(transport, await take(transport, 3))
    finish_as_php(broker, *ids(broker))
    await assert_nothing_comes(transport)
    assert not broker.call("EXISTS", *map(broker.key, PARTS))


@pytest.mark.parametrize("lost", [*([part] for part in PARTS), PARTS], ids=[*PARTS, "all"])
async def test_the_index_is_rebuilt_when_a_part_of_it_is_lost(broker, lost):
    async with broker.open() as transport:
        await transport.send_many(notes(900), key=lambda note: note.number % 3)
        held, retry, free = await take(transport, 3)
        await assert_nothing_comes(transport)
        await defer(transport, [retry])
        await transport.release([free])
        assert broker.call("DEL", *map(broker.key, lost)) == len(lost)
        run = await transport.get(1000, PLENTY)
        assert numbers(run) == list(range(2, 900, 3))
        await transport.ack([held, *run])
        assert numbers(await take(transport, 299)) == list(range(3, 900, 3))
        await assert_counts(transport, delayed=1, ready=299, in_flight=299)


@pytest.mark.parametrize("deleted", ["stream", "group"])
@pytest.mark.parametrize("php_is_first", [False, True])
async def test_a_group_that_is_made_anew_owes_nothing_to_the_old(broker, deleted, php_is_first):
    async with broker.open() as transport:
        await transport.send(Note(-1))
        await transport.send_many(notes(3), key="a")
        await defer(transport, await take(transport, 2))
        await assert_nothing_comes(transport)
        if deleted == "stream":
            broker.call("DEL", broker.stream)
            await transport.send(Note(-1))
            await transport.send_many(notes(3), key="a")
        else:
            broker.call("XGROUP", "DESTROY", broker.stream, broker.group)
            broker.call("XGROUP", "CREATE", broker.stream, broker.group, 0)
        if php_is_first:
            read = ("GROUP", broker.group, "php", "COUNT", 1, "STREAMS", broker.stream, ">")
            broker.call("XREADGROUP", *read)
        assert await drain(transport, 4 - php_is_first) == [-1, 0, 1, 2][php_is_first:]
        if php_is_first:
            finish_as_php(broker, *ids(broker))
    assert broker.leftovers() == []


async def test_a_key_in_the_way_stops_a_fetch_before_it_takes_anything(broker, transport):
    await transport.send_many(notes(2), key="a")
    broker.call("SET", broker.key("lines"), "in the way")
    with pytest.raises(TransportError, match="WRONGTYPE"):
        await transport.get(1, PLENTY)
    assert broker.pending() == []
    broker.call("DEL", broker.key("lines"))
    assert await drain(transport, 2) == [0, 1]


async def test_a_newer_index_is_refused_and_left_alone(broker, transport):
    broker.call("HSET", broker.key("index"), "format", 3)
    with pytest.raises(TransportError, match="newer version"):
        await transport.get(1, PLENTY)
    assert broker.call("HGETALL", broker.key("index")) == [b"format", b"3"]


async def test_a_full_server_keeps_order_and_waits_while_it_is_drained(own_broker):
    async with own_broker.open() as transport:
        await transport.send_many(notes(9), key=lambda note: note.number % 3)
        own_broker.call("CONFIG", "SET", "maxmemory", 1)
        retry, handed_back, bad = await take(transport, 3)
        await assert_nothing_comes(transport)
        await transport.record_attempts({bad: 1})
        with pytest.raises(TransportError, match="maxmemory"):
            await transport.reject([Failure(bad, "no")])
        await defer(transport, [retry], 0.05)
        await transport.release([handed_back])
        await own_broker.lose_leases(transport)
        seen = await drain(transport, 9)
    assert sorted(seen, key=lambda number: number % 3) == [0, 3, 6, 1, 4, 7, 2, 5, 8]
    assert own_broker.leftovers() == []
