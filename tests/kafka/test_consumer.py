import itertools
import random
import time

import pytest
import trio
from aiokafka.consumer.fetcher import PartitionRecords

from nexus_trio.kafka import ConsumerRebalanceListener, ConsumerStoppedError, IllegalOperation
from nexus_trio.kafka.errors import CorruptRecordException
from tests.support.workers import until


async def take(consumer, count, *partitions):
    with trio.fail_after(30):
        return [(await consumer.getone(*partitions)).offset for _ in range(count)]


class Listener(ConsumerRebalanceListener):
    def __init__(self):
        self.assignments = 0

    def on_partitions_revoked(self, revoked):
        pass

    def on_partitions_assigned(self, assigned):
        self.assignments += 1


async def test_position_and_commit_count_only_the_records_given(topic):
    await topic.fill(100)
    async with topic.consumer(enable_auto_commit=False) as consumer:
        assert await take(consumer, 3) == [0, 1, 2]
        assert await consumer.position(topic.first) == 3
        await consumer.commit()
        assert await consumer.committed(topic.first) == 3
        batches = await consumer.getmany(max_records=2)
        assert [record.offset for record in batches[topic.first]] == [3, 4]
        await consumer.commit({topic.first: 4})
    assert await topic.committed() == {0: 4}


async def test_auto_commit_counts_only_the_records_given_on_its_timer_and_at_stop(topic):
    await topic.fill(100)
    async with topic.consumer(auto_commit_interval_ms=20) as consumer:
        await take(consumer, 3)
        with trio.fail_after(30):
            while not (committed := await consumer.committed(topic.first)):
                await trio.sleep(0.01)
        assert committed <= 3
    with trio.CancelScope() as scope:
        async with topic.consumer(auto_commit_interval_ms=10**6) as consumer:
            assert await take(consumer, 2) == [3, 4]
            scope.cancel()
    assert await topic.committed() == {0: 5}


async def test_a_rebalance_commits_the_records_given_and_drops_the_rest(topic):
    await topic.fill(50, 0)
    await topic.fill(50, 1)
    listener = Listener()
    async with topic.consumer(listener, auto_commit_interval_ms=10**6) as old:
        await take(old, 3, topic.first)
        await take(old, 3, topic.second)
        async with topic.consumer() as new:
            await until(lambda: listener.assignments == 2)
            assert await topic.committed() == {0: 3, 1: 3}
            assert await take(old, 47) == await take(new, 47) == list(range(3, 50))
            assert await old.getmany(timeout_ms=50) == {}


async def test_every_kind_of_seek_drops_what_was_prefetched(topic):
    await topic.fill(100)
    async with topic.consumer(enable_auto_commit=False) as consumer:
        await take(consumer, 5)
        await consumer.commit()
        consumer.seek(topic.first, 50)
        assert await take(consumer, 1) == [50]
        await consumer.seek_to_committed(topic.first)
        assert await take(consumer, 1) == [5]
        await consumer.seek_to_beginning()
        assert await take(consumer, 1) == [0]
        await consumer.seek_to_end()
        assert await consumer.position(topic.first) == 100
        assert await consumer.getmany() == {}


async def test_a_pause_holds_back_prefetched_records_and_resume_wakes_the_reader(topic):
    await topic.fill(10)
    async with topic.consumer() as consumer, trio.open_nursery() as nursery:
        await take(consumer, 1)
        consumer.pause(topic.first)
        assert consumer.paused() == {topic.first}
        assert await consumer.getmany(timeout_ms=50) == {}

        async def resume():
            await until(lambda: consumer._native._fetcher._fetch_waiters)
            consumer.resume(topic.first)

        nursery.start_soon(resume)
        assert await take(consumer, 9) == list(range(1, 10))


async def test_a_listener_runs_in_trio_may_seek_and_commit_and_cannot_deadlock(topic):
    await topic.fill(20)
    seen = []

    class Seeker(ConsumerRebalanceListener):
        async def on_partitions_assigned(self, assigned):
            await trio.sleep(0)
            if not seen:
                consumer.seek(topic.first, 7)

        async def on_partitions_revoked(self, revoked):
            if revoked and not seen:
                await consumer.commit()
                outcomes = [await consumer.position(topic.first)]
                for method in (consumer.getone, consumer.getmany, consumer.stop):
                    try:
                        await method()
                    except IllegalOperation:
                        outcomes.append("refused")
                seen.extend(outcomes)

    consumer = topic.consumer(Seeker(), enable_auto_commit=False)
    async with consumer:
        assert await take(consumer, 2) == [7, 8]
        async with topic.consumer(enable_auto_commit=False):
            assert seen == [9, "refused", "refused", "refused"]
    assert await topic.committed() == {0: 9}


async def test_a_deserializer_that_raises_loses_no_record(topic):
    await topic.fill(10, 0)
    await topic.fill(4, 1)

    def decode(value):
        trio.lowlevel.current_task()
        if value == b"5":
            raise ValueError("not five")
        return int(value)

    values, errors = {0: [], 1: []}, []
    async with topic.consumer(value_deserializer=decode) as consumer:
        with trio.fail_after(30):
            while not errors or len(values[1]) < 4:
                try:
                    for tp, records in (await consumer.getmany(timeout_ms=100)).items():
                        values[tp.partition] += [record.value for record in records]
                except ValueError as error:
                    errors.append(error)
        assert values == {0: [0, 1, 2, 3, 4], 1: [0, 1, 2, 3]}
        assert "offset 5" in errors[0].__notes__[0]
        assert await consumer.position(topic.first) == 5
        consumer.seek(topic.first, 6)
        assert await take(consumer, 4) == [6, 7, 8, 9]


async def test_3000_getmany_calls_under_tiny_deadlines_lose_nothing(topic):
    await topic.fill(30_000)
    chance, offsets, cancelled = random.Random(1), [], 0
    async with topic.consumer(max_partition_fetch_bytes=4096) as consumer:
        calls = itertools.count()
        while next(calls) < 3000 or not offsets:  # on a busy machine, the first fetch is late
            with trio.move_on_after(chance.uniform(0, 0.001)) as scope:
                batches = await consumer.getmany(timeout_ms=1000, max_records=20)
                offsets += [record.offset for record in batches.get(topic.first, ())]
            cancelled += scope.cancelled_caught
        assert cancelled
        offsets += await take(consumer, 30_000 - len(offsets))
        assert len(consumer._native._fetcher._fetch_waiters) <= 1
        assert consumer._native._subscription._fetch_count == 0
    assert offsets == list(range(30_000))


async def test_a_loop_that_burns_cpu_is_not_evicted(topic):
    await topic.fill(2000)
    listener, offsets = Listener(), []
    # One prefetch takes 2 s to work through, which is longer than the poll interval.
    options = {"session_timeout_ms": 2000, "max_poll_interval_ms": 1500}
    async with topic.consumer(listener, **options) as consumer:
        async for record in consumer:
            offsets.append(record.offset)
            end = time.perf_counter() + 0.002
            while time.perf_counter() < end:
                pass
            if record.offset == 1999:
                break
        await consumer.commit()
    assert offsets == list(range(2000))
    assert listener.assignments == 1


async def test_stop_ends_a_waiting_loop_and_later_calls_fail(topic):
    async with topic.consumer() as consumer, trio.open_nursery() as nursery:

        async def read():
            assert [record async for record in consumer] == []

        nursery.start_soon(read)
        await until(lambda: consumer._native._fetcher._fetch_waiters)
        await consumer.stop()
    with pytest.raises(ConsumerStoppedError):
        await consumer.getmany()


async def test_stop_is_bounded_without_a_broker_and_fails_a_pending_commit(topic):
    await topic.fill(1)
    async with topic.consumer(request_timeout_ms=1500) as consumer:
        await take(consumer, 1)

        async def commit():
            with pytest.raises(ConsumerStoppedError):
                await consumer.commit()

        with topic.frozen(), trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(commit)
                await until(consumer._native._coordinator._commit_lock.locked)
                await consumer.stop()


async def test_a_corrupt_batch_loses_no_record_of_another_partition(topic, monkeypatch):
    await topic.fill(5, 0)
    await topic.fill(5, 1)
    unpack, count = PartitionRecords._consumer_record, itertools.count()

    def corrupt_once(self, tp, record):
        if next(count) == 5:  # the first record of whichever partition comes second
            raise CorruptRecordException
        return unpack(self, tp, record)

    monkeypatch.setattr(PartitionRecords, "_consumer_record", corrupt_once)
    async with topic.consumer() as consumer:
        await until(lambda: len(consumer._native._fetcher._records) == 2)
        with pytest.raises(CorruptRecordException):
            await consumer.getone()
        assert await consumer.position(topic.first) == await consumer.position(topic.second) == 0
        assert sorted(await take(consumer, 10)) == sorted([*range(5), *range(5)])
