"""Staying in the group, rebalances, and a broker that goes away."""

import signal

import pytest
import trio

from tests.support.brokers import Note, assert_counts, notes, take
from tests.support.workers import until


async def fill_for_a_known_group(topic, count):
    """In a group's first run, aiokafka happens not to enforce the poll interval."""
    async with topic.open() as transport:
        await transport.send_many(notes(count))
        await take(transport, 1)


async def test_a_handler_that_outlasts_session_and_poll_interval_is_not_evicted(topic, caplog):
    await fill_for_a_known_group(topic, 7000)  # more than the buffer holds
    seen = []

    async def handle(number):
        seen.append(number)
        if number == 0:
            await trio.sleep(3.5)

    async with topic.working(handle, session_timeout_ms=3000, max_poll_interval_ms=2500):
        await until(lambda: len(seen) >= 7000)
    assert seen == list(range(7000))
    assert "no longer ours" not in caplog.text


async def test_steady_slow_work_on_a_full_buffer_keeps_polling(topic, caplog):
    await fill_for_a_known_group(topic, 20_000)
    caplog.set_level("INFO")
    seen = []

    async def handle(number):
        seen.append(number)
        await trio.sleep(0.02)

    async with topic.working(handle, max_poll_interval_ms=2500):
        await until(lambda: len(seen) >= 175)
        assert "LeaveGroup" not in caplog.text
    assert seen == list(range(len(seen)))


async def test_an_ack_after_the_drain_is_dropped_and_the_worker_goes_on(topic, caplog):
    await topic.send(notes(1))
    seen, finish = [], trio.Event()

    async def handle(number):
        seen.append(number)
        await finish.wait()

    async with topic.working(handle, drain_timeout=0.2):
        await until(lambda: seen)
        async with topic.open() as other:
            await other.get(0, 0)  # joins, and takes nothing
            await until(lambda: "outlasted the drain_timeout" in caplog.text)
            caplog.set_level("INFO")
            await until(lambda: "Assigned partitions" in caplog.text)
            finish.set()
            await until(lambda: "no longer ours to settle" in caplog.text)
        await topic.send([Note(1)])
        await until(lambda: 1 in seen)
    assert seen == [0, 0, 1]


async def test_members_join_and_leave_under_load_with_no_repeat_or_reordering(topic):
    topic.create(partitions=4)
    await topic.send(notes(12_000), key=lambda note: note.number % 20)
    seen, pause = [], 0.002

    def handler(own):
        def handle(number):
            seen.append(number)
            own.append(number)
            return trio.sleep(pause) if pause else None

        return handle

    async with topic.working(handler([])):
        await until(lambda: len(seen) > 50)
        for _ in range(3):
            async with topic.working(handler(own := [])):
                await until(lambda own=own: len(own) > 50)
        pause = 0
        await until(lambda: len(seen) >= 12_000)
    for key in range(20):
        assert [n for n in seen if n % 20 == key] == list(range(key, 12_000, 20))


async def test_a_member_that_stops_during_a_rebalance_leaves_the_group(topic):
    await topic.send(notes(1))
    seen, finish, patient = [], trio.Event(), {"session_timeout_ms": 300_000}

    async def handle(number):
        seen.append(number)
        await finish.wait()

    def members():
        return len(topic.admin("describe_consumer_groups", [topic.group])[0].members)

    async with topic.working(handle):
        await until(lambda: seen)
        async with topic.open(**patient) as brief:
            await brief.get(0, 0)
            await until(lambda: members() == 2)
        finish.set()
        with trio.move_on_after(10):
            await until(lambda: members() == 1)
        assert members() == 1


async def test_a_silent_broker_does_not_hold_up_a_stop(topic, kafka):
    await topic.send(notes(1))
    started, frozen = trio.Event(), trio.Event()

    async def handle(number):
        started.set()
        await frozen.wait()

    try:
        async with topic.working(handle):
            await started.wait()
            kafka.signal(signal.SIGSTOP)
            frozen.set()
            began = trio.current_time()
        assert trio.current_time() - began < 10  # the shutdown's own timeout
    finally:
        kafka.signal(signal.SIGCONT)


async def test_a_dead_broker_is_reported_holds_up_no_stop_and_is_waited_for(topic, kafka, caplog):
    await topic.send(notes(1))
    seen = []
    async with topic.working(seen.append), topic.open() as observer:
        await assert_counts(observer)
        try:
            async with topic.working(seen.append, group=f"{topic.group}-2"):
                await until(lambda: len(seen) == 2)
                kafka.kill()
                await until(lambda: "Failed fetch" in caplog.text)
                began = trio.current_time()
            assert trio.current_time() - began < 10  # the shutdown's own timeout
            ours = f"Kafka at {kafka.address}"
            await until(lambda: ours in caplog.text and "default-receiver" in caplog.text)
        finally:
            kafka.kill()
            await trio.to_thread.run_sync(kafka.start)
        await observer.send(Note(1))
        await until(lambda: 1 in seen)
    assert seen == [0, 0, 1]


@pytest.mark.usefixtures("with_and_without_ids")
async def test_consuming_resumes_when_the_topic_is_deleted_and_made_anew(topic):
    await topic.send(notes(5))
    seen = []
    async with topic.working(seen.append):
        await until(lambda: topic.committed() == 5)
        topic.admin("delete_topics", [topic.topic])
        await topic.send([Note(5)])
        await until(lambda: 5 in seen)
    assert seen == list(range(6))
