"""Looking and purging beside other groups and PHP, and over more than one step."""

import json
from functools import partial

import pytest
import trio

from nexus_trio import (
    ConfigurationError,
    Outgoing,
    PartialResultError,
    PurgeError,
    TransportError,
    TransportStatistics,
    open_transport,
)
from tests.support.brokers import SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.processes import Project
from tests.transports.redis.test_permissions import LISTED, dsn_for


def mixed(count, key=None):
    return [Outgoing(b"%d" % n, {"type": "AB"[n % 2]}, key) for n in range(count)]


def stored(broker):
    return {key: broker.call("DUMP", key) for key in broker.call("KEYS", f"{broker.stream}*")}


async def test_each_part_is_walked_in_several_steps(broker, transport):
    await transport.publish(mixed(2500, b"a"))
    assert not await transport.get(1, 1, ["A"])  # it reads some into the index
    await transport.publish([*mixed(4500), Outgoing(b"", {"type": "rare"})])
    for n in range(0, 4500, 500):  # all with one due time
        members = (
            b'{"body":"%d","headers":{"type":"%c"}}' % (i, b"AB"[i % 2]) for i in range(n, n + 500)
        )
        broker.call("ZADD", f"{broker.stream}__queue", *(x for m in members for x in (2**45, m)))
    half, one = TransportStatistics(3500, 2250, 0, 0), TransportStatistics(1, 0, 0, 0)
    assert await transport.statistics_by_type() == {"A": half, "B": half, "rare": one}
    assert len(await transport.peek(type="rare")) == 1
    assert len({m.message_id for m in await transport.peek(type="B", limit=9999)}) == 5750
    assert await transport.purge("A") == 5750
    assert await transport.statistics_by_type() == {"B": half, "rare": one}
    assert await transport.purge() == 5751
    assert broker.call("KEYS", f"{broker.stream}__*") == broker.pending() == []


@pytest.mark.parametrize(("type", "left"), [(None, []), ("A", [1, 3, 5]), ("C", range(6))])
async def test_a_purge_leaves_other_groups_their_messages(broker, transport, caplog, type, left):
    async with open_transport(f"{broker.dsn}-too", SERIALIZER) as other:
        await other.prepare()
        await transport.prepare()
        await transport.publish(mixed(6, b"a"))
        await transport.send(Note(1), delay=600)
        assert await transport.purge(type) == 6 - len(left)
        assert "1 delayed message(s) stay" in caplog.text
        assert len(broker.pending()) == (3 if type == "A" else 0)
        for each, expected in ((transport, left), (other, range(6))):
            await assert_counts(each, ready=len(expected), delayed=1)
            assert [int(d.body) for d in await take(each, len(expected))] == list(expected)


async def test_a_purge_that_would_harm_others_is_refused(broker, transport):
    broker.call("XGROUP", "CREATE", broker.stream, "other", 0, "MKSTREAM")
    broker.call("XADD", broker.stream, "*", "body", "one")
    with pytest.raises(ConfigurationError, match="no such group"):
        await transport.purge()
    await transport.prepare()
    broker.call("XGROUP", "CREATECONSUMER", broker.stream, broker.group, "php")
    with pytest.raises(ConfigurationError, match="PHP workers"):
        await transport.purge("A")
    assert await transport.purge() == 1
    assert broker.call("XLEN", broker.stream) == 1


async def test_a_purge_ends_although_more_is_sent_than_it_deletes(broker, transport):
    run = transport.session.link.run

    async def send_and_run(script, *args, **options):
        if script == "purge":
            broker.call("EVAL", flood, 2, broker.stream, f"{broker.stream}__queue")
        return await run(script, *args, **options)

    flood = """local time = redis.call('TIME')
    for i = 1, 2100 do
      redis.call('XADD', KEYS[1], '*', 'body', i)
      redis.call('ZADD', KEYS[2], time[1] * 1000 + time[2] / 1000 + 1e6, time[2] .. ' ' .. i)
    end"""
    await transport.send(Note(1), delay=9000)
    await transport.send(Note(2))
    transport.session.link.run = send_and_run
    with trio.fail_after(30):
        assert await transport.purge() > 2
    assert await transport.peek(type="Note") == []


async def test_a_monitor_sees_foreign_entries_and_writes_nothing(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(2), key="a")
        await transport.release(await take(transport, 1))
    broker.call("DEL", broker.key("ready"))  # a worker would rebuild the index
    broker.call("XADD", broker.stream, "*", "message", b"\xff{")
    broker.call("ZADD", f"{broker.stream}__queue", 1000, '{"body":"php","headers":{"type":"P"}}')
    before = stored(broker)
    async with open_transport(dsn_for(broker, LISTED["monitor"]), SERIALIZER) as monitor:
        php, *ours, unreadable = await monitor.peek()
        assert set(await monitor.statistics_by_type()) == {"Note", "P", None}
        assert await monitor.oldest_age() > 1e9
    assert (php.type, php.body, php.sent_at, php.state) == ("P", b"php", None, "ready")
    assert ([each.key for each in ours], unreadable.body) == ([b"a"] * 2, b"\xff{")
    assert stored(broker) == before


async def test_a_retry_is_as_old_as_its_due_time(broker, transport):
    broker.call("XADD", broker.stream, "1-0", "body", "ancient")
    assert await transport.oldest_age() > 1e9
    [delivery] = await take(transport, 1)
    delivery.delay = 0.01
    await transport.defer([delivery])
    await assert_counts(transport, ready=1)
    assert await transport.oldest_age() < 60
    assert [each.state for each in await transport.peek()] == ["ready"]


async def test_a_record_without_the_name_of_a_type_is_read(broker, transport):
    await transport.send(Note(1), key="a")
    await transport.release([delivery := (await take(transport, 1))[0]])
    record = broker.call("HGET", broker.key("records"), delivery.id)
    broker.call("HSET", broker.key("records"), delivery.id, record.removesuffix(b"\xc0"))
    assert [each.type for each in await transport.peek()] == ["Note"]
    assert numbers(await take(transport, 1)) == [1]


@pytest.mark.parametrize("unread", [30, 21_000])
async def test_the_counts_are_right_whichever_side_is_counted(broker, transport, unread):
    fill = "for i = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'body', i) end"
    read = "redis.call('XREADGROUP', 'GROUP', ARGV[1], 'php', 'STREAMS', KEYS[1], '>')"
    await transport.prepare()
    broker.call("EVAL", fill, 1, broker.stream, 20_100)
    broker.call("EVAL", read, 1, broker.stream, broker.group)
    broker.call("EVAL", fill, 1, broker.stream, unread)
    assert await transport.statistics() == TransportStatistics(unread, 0, 20_100, 0)


async def test_a_full_server_can_be_purged(own_broker):
    async with own_broker.open() as transport:
        await transport.publish(mixed(4, b"a"))
        await transport.release(await take(transport, 1))
        await transport.send(Note(1), delay=600)
        own_broker.call("CONFIG", "SET", "maxmemory", 1)
        async with own_broker.open() as operator:
            assert len(await operator.peek()) == 5
            assert (await operator.purge("A"), await operator.purge()) == (2, 3)


async def test_a_scan_that_runs_out_of_time_says_what_it_has_not_read(transport):
    await transport.publish([*mixed(5000), Outgoing(b"", {"type": "rare"})])
    await transport.publish([Outgoing(b"later", {"type": "rare"})], delay=600)
    with pytest.raises(PartialResultError) as counted:
        await transport.statistics_by_type(scan_seconds=0)
    half, later = TransportStatistics(1000, 0, 0, 0), TransportStatistics(0, 1, 0, 0)
    assert counted.value.found == {"A": half, "B": half, "rare": later}
    with pytest.raises(PartialResultError) as searched:
        await transport.peek(type="rare", scan_seconds=0)
    assert [each.body for each in searched.value.found] == [b"later"]
    assert {(cut.value.read, cut.value.unread) for cut in (counted, searched)} == {(2001, 3001)}
    assert len(await transport.peek(type="B", scan_seconds=0)) == 20
    assert len(await transport.peek(type="rare", scan_seconds=60)) == 2


def deliver(broker, count):
    read = """return redis.call(
      'XREADGROUP', 'GROUP', ARGV[1], 'php', 'COUNT', ARGV[2], 'STREAMS', KEYS[1], '>')[1][2]"""
    return [id for id, _ in broker.call("EVAL", read, 1, broker.stream, broker.group, count)]


async def test_a_long_stream_is_counted_without_reading_it(broker, transport):
    await transport.prepare()
    await transport.publish(mixed(10_000))
    *_, last = deliver(broker, 5000)
    broker.call("XACK", broker.stream, broker.group, last)
    broker.call("XDEL", broker.stream, last)  # from here on, Redis gives no `lag`
    if b"entries-read" in broker.call("XINFO", "GROUPS", broker.stream)[0]:  # since Redis 7
        assert await transport.statistics_within(0) == TransportStatistics(5000, 0, 4999, 0)
    assert await transport.statistics() == TransportStatistics(5000, 0, 4999, 0)


@pytest.mark.parametrize("delivered", [4500, 7500])
async def test_a_count_that_is_cut_short_is_never_too_low(broker, transport, delivered):
    await transport.prepare()
    await transport.publish(mixed(12_000))
    broker.call("XACK", broker.stream, broker.group, *deliver(broker, delivered)[:3000])
    [(last, _)] = broker.call("XREVRANGE", broker.stream, "+", "-", "COUNT", 1)
    broker.call("XDEL", broker.stream, last)
    park = """for i = 1, 5000 do
      redis.call('XADD', KEYS[1], '*', 'failed_group', i % 2 == 0 and ARGV[1] or 'other') end"""
    broker.call("EVAL", park, 1, f"{broker.stream}__failed", broker.group)
    exact = TransportStatistics(11_999 - delivered, 0, delivered - 3000, 2500)
    with pytest.raises(PartialResultError) as caught:
        await transport.statistics_within(0)
    cut = caught.value
    assert exact.ready < cut.found.ready <= exact.ready + 3000
    assert (cut.found.failed, cut.read, cut.unread) == (4000, 6000, 10_999)
    assert await transport.statistics() == await transport.statistics_within(60) == exact


@pytest.mark.parametrize("pending", [0, 2100])
async def test_as_many_kept_entries_as_deleted_ones_do_not_count_as_ready(broker, pending):
    async with broker.open(delete_after_ack="false") as transport:
        await transport.publish(mixed(pending + 100))
        broker.call("XACK", broker.stream, broker.group, *deliver(broker, pending + 50)[:50])
        assert await transport.purge() == 50
        await transport.publish(mixed(70))
        assert await transport.statistics() == TransportStatistics(70, 0, pending, 0)


async def test_entries_that_are_kept_for_another_group_do_not_count_as_ready(broker, transport):
    await transport.publish(mixed(2200))
    acked = deliver(broker, 2150)[:50]
    assert await transport.purge() == 50
    broker.call("XGROUP", "CREATE", broker.stream, "slower", "0")
    broker.call("XACK", broker.stream, broker.group, *acked)
    await transport.publish(mixed(70))
    assert await transport.statistics() == TransportStatistics(70, 0, 2100, 0)


async def test_large_entries_are_counted_a_few_at_a_time(broker, transport):
    async def note_and_run(script, *args, **options):
        answer = await run(script, *args, **options)
        steps.extend(answer[:1] if script == "count" else [])
        return answer

    steps, run = [], transport.session.link.run
    transport.session.link.run = note_and_run
    for _ in range(12):
        parked = ("failed_group", broker.group, "body", b"x" * 2**20)
        broker.call("XADD", f"{broker.stream}__failed", "*", *parked)
    assert await transport.statistics() == TransportStatistics(0, 0, 0, 12)
    assert sum(steps) == 12
    assert max(steps) <= 5


async def test_a_scan_that_ends_with_its_last_step_is_whole(broker, transport):
    await transport.publish(mixed(2000))
    assert set(await transport.statistics_by_type(scan_seconds=0)) == {"A", "B"}
    assert await transport.peek(type="C", scan_seconds=0) == []
    park = "for i = 1, 2000 do redis.call('XADD', KEYS[1], '*', 'failed_group', ARGV[1]) end"
    broker.call("EVAL", park, 1, f"{broker.stream}__failed", broker.group)
    assert await transport.statistics_within(0) == TransportStatistics(2000, 0, 0, 2000)


async def test_the_commands_say_what_they_have_not_read(broker, transport, tmp_path):
    async def run(*words):
        result = await trio.to_thread.run_sync(partial(project.run, *words, "hasty:worker"))
        return json.loads(result.stdout) if "json" in words else result.stdout.splitlines()

    await transport.publish([*mixed(5000), Outgoing(b"", {"type": "rare"})])
    note = "default: only 2000 of 5001 messages were read; --full reads the rest"
    extent, rare = {"read": 2000, "unread": 3001}, ("peek", "--type", "rare")
    with Project(tmp_path) as project:
        project.write("hasty.py", HASTY.format(dsn=broker.dsn))
        *_, rest, last = await run("stats", "--by-type")
        assert (rest.split(), last) == (["(not", "read)", "3001", "0", "0", "0"], note)
        found = (await run("stats", "--by-type", "--format", "json"))["transports"]["default"]
        assert (found["ready"], found["by_type_partial"]) == (5001, extent)
        assert await run(*rare) == ["No message that was read matches", note]
        assert await run(*rare, "--format", "json") == [{"transport": "default", "partial": extent}]
        assert [each["type"] for each in await run(*rare, "--full", "--format", "json")] == ["rare"]
        assert (await run("stats", "--by-type", "--full"))[-1].split()[:2] == ["rare", "1"]


HASTY = """
    from nexus_trio import Worker
    from nexus_trio.messenger.scans import Scan

    begin = Scan.__init__
    Scan.__init__ = lambda scan, seconds=None: begin(scan, seconds and 0)
    worker = Worker({dsn!r})
"""


async def test_a_purge_that_fails_says_how_many_it_had_removed(broker, transport):
    run = transport.session.link.run

    async def fail_half_way(script, *args, **options):
        if broker.call("XLEN", broker.stream) < 2000:
            raise TransportError("it is away")
        return await run(script, *args, **options)

    await transport.publish(mixed(5000))
    transport.session.link.run = fail_half_way
    with pytest.raises(PurgeError, match="at least 4000 when it failed: it is away") as caught:
        await transport.purge()
    transport.session.link.run = run
    assert (caught.value.removed, await transport.purge()) == (4000, 1000)
