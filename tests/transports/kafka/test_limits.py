"""A commit that is full, a lease that is not renewed, and records that are large."""

import time

import pytest
import trio

from nexus_trio import HealthState, RetryAfter
from tests.support.brokers import PATIENCE, PLENTY, assert_counts, notes, numbers, take
from tests.support.fleet import Fleet
from tests.support.processes import Project, peak_mib
from tests.support.workers import until


def produce(topic, bodies, partition=0, padding=0, **config):
    producer = topic.producer(**{"message.max.bytes": 2**25, **config})
    for body in bodies:
        headers = {"note": body[:20] + b"x" * padding} if padding else {}  # no two are the same
        producer.produce(topic.topic, body, partition=partition, headers=headers)
        if len(body) > 2**20:
            producer.flush(PATIENCE)
    assert not producer.flush(PATIENCE)


def numbered(numbers):
    return (b'{"number": %d}' % number for number in numbers)


async def test_a_full_commit_is_reported_and_stops_no_other_partition(topic, caplog):
    topic.create(partitions=2)
    produce(topic, numbered(range(60_000)))
    waiting, handled = [], set()

    def handle(number):
        if number > 0 and pow(number, 3, 1_000_003) % 10 == 0:
            waiting.append(number)
            raise RetryAfter(600)
        handled.add(number)

    async with topic.working(handle) as running:
        await until(lambda: running.health().state is HealthState.BLOCKED)
        produce(topic, numbered(range(-5000, 0)), partition=1)
        await until(lambda: handled.issuperset(range(-5000, 0)))
        await until(lambda: f"{len(waiting):,} of them" in str(running.health().reason))
        await until(lambda: "is blocked" in caplog.text)
        health = running.health()
    assert (health.live, health.ready) == (True, True)
    assert f"partition 0 of {topic.topic} has filled the 4,096 bytes" in health.reason
    assert f"{len(waiting):,} of them waiting for a retry" in health.reason
    assert caplog.text.count("is blocked") == 1

    async with topic.open() as heir:
        again = await take(heir, len(waiting))
    assert numbers(again) == waiting
    assert min(delivery.delay for delivery in again) > 600 - 3 * PATIENCE


async def test_a_block_ends_a_wait_once_and_lifts_as_messages_finish(topic):
    await topic.send(notes(7000))
    async with topic.open() as transport:
        held = []
        with trio.fail_after(PATIENCE):
            while not transport.blocked_by():
                await transport.wait(0)
                held += await transport.get(1000, PLENTY)
            await transport.wait(0)  # no fetch has ended with the block known, so it is news
        while more := await transport.get(1000, PLENTY):
            held += more
        with trio.move_on_after(0.2) as waited:
            await transport.wait(0)
        assert waited.cancelled_caught

        await transport.ack(held)
        assert transport.blocked_by() is None
        held += await take(transport, 7000 - len(held))
    assert numbers(held) == list(range(7000))


async def test_a_member_that_slept_past_its_session_gives_nothing_from_its_buffer(
    topic, monkeypatch
):
    await topic.send(notes(20))
    async with topic.open() as sleeper:
        await sleeper.ack(await take(sleeper, 1))
        await topic.lose_leases(sleeper)
        async with topic.open() as other:
            await other.ack(await take(other, 19))
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + sleeper.lease)
        assert not await sleeper.get(1, PLENTY)
        await assert_counts(sleeper)


async def test_a_renewal_during_a_rebalance_recalls_the_message(topic):
    """A commit would pass, though the group will not wait for another whole lease."""
    await topic.send(notes(1))
    rare = {"session_timeout_ms": 60_000, "heartbeat_interval_ms": 30_000, "drain_timeout": 1}
    async with topic.open(**rare) as first, topic.open() as second:
        [delivery] = await take(first, 1)
        await second.get(0, 0)  # joins, and takes nothing
        with trio.fail_after(first.lease):
            while not delivery.recalled:
                assert not await first.renew([delivery])
                await trio.sleep(0.05)
        assert not await first.ack([delivery])


@pytest.mark.parametrize(
    ("count", "body", "header", "codec", "seconds"),
    [(5000, 0, 60_000, "zstd", 0.001), (24, 15 * 2**20, 0, "none", 0.2)],
    ids=["headers", "bodies"],
)
def test_a_worker_stays_under_250_mib(topic, tmp_path, count, body, header, codec, seconds):
    topic.create(partitions=3, max_message_bytes=2**25)
    for partition in range(3):
        own = range(partition, count, 3)
        bodies = (b'{"number": %d, "note": "%s"}' % (n, b"x" * body) for n in own)
        produce(topic, bodies, partition, header, **{"compression.type": codec})
    with Project(tmp_path) as project:
        work = f"await trio.sleep({seconds})"
        fleet = Fleet(project, topic.dsn, work=work, options="concurrency=10")
        worker, fleet.sent = fleet.add(), count
        fleet.wait_for(count)
        assert peak_mib(worker) < 250
    topic.admin("delete_topics", [topic.topic])
