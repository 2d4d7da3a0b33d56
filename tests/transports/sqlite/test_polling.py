"""A wait polls the file on the connection's thread, and ends when a fetch has something to do."""

import os
import sqlite3

import pytest
import trio
import trio.testing

from nexus_trio.transports.sqlite import transport as sqlite_transport
from nexus_trio.transports.sqlite.queue import Queue
from tests.support.brokers import PATIENCE, PLENTY, Note, Sqlite, notes, numbers, take
from tests.support.workers import until

DAY = 86_400


@pytest.fixture(autouse=True)
def looks(monkeypatch):
    """What each look found. Only a look ends a wait."""
    found, has_work = [], Queue.has_work

    def look(queue, db, skip):
        found.append(has_work(queue, db, skip))
        return found[-1]

    monkeypatch.setattr(Queue, "has_work", look)
    monkeypatch.setattr(sqlite_transport, "_QUIET_SECONDS", DAY)
    return found


async def a_send(broker, other):
    await other.send(Note(3))


async def a_due_delay(broker, other):
    broker.sql("UPDATE nexus_delays SET due = 1.0")


async def a_due_retry(broker, other):
    broker.sql("UPDATE nexus_messages SET due = 1.0 WHERE id = 1")


async def an_expired_lease(broker, other):
    broker.sql("UPDATE nexus_messages SET deadline = 0 WHERE id = 2")


async def a_replaced_file(broker, other):
    (folder := broker.path.parent / "backup").mkdir()
    async with (backup := Sqlite(folder)).open() as transport:
        await transport.send(Note(4))
    os.replace(backup.path, broker.path)


@pytest.mark.parametrize(
    ("news", "number"),
    [(a_due_retry, 0), (an_expired_lease, 1), (a_due_delay, 2), (a_send, 3), (a_replaced_file, 4)],
)
async def test_a_wait_lasts_until_there_is_news(broker, looks, news, number):
    async with broker.open(redeliver_timeout=DAY) as other, broker.open() as worker:
        await other.send_many(notes(2))
        await other.send(Note(2), delay=DAY)
        retry, _ = await take(other, 2)
        retry.delay = DAY
        await other.defer([retry])
        assert not await worker.get(10, PLENTY)
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(worker.wait, 0.005)
                await until(lambda: len(looks) >= 3)
                assert nursery.child_tasks
                await news(broker, other)
        assert numbers(await worker.get(10, PLENTY)) == [number]


async def test_each_of_two_waits_looks_for_its_own_types(broker, looks):
    async with broker.open() as other, broker.open() as worker:
        await other.send(Note(1))
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(worker.wait, 0.005, {"Note"})
                await until(lambda: len(looks) >= 3)
                assert not any(looks)
                await worker.wait(0.005)


async def test_a_thread_that_is_never_idle_still_looks(broker):
    async def keep_busy():
        while True:
            await worker.statistics()

    async with broker.open() as other, broker.open() as worker, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(keep_busy)
        await other.send(Note(1))
        with trio.fail_after(PATIENCE):
            await worker.wait(0.05)
        nursery.cancel_scope.cancel()


async def test_a_look_that_fails_ends_the_wait_and_not_the_thread(broker, monkeypatch):
    def fail(queue, db, skip):
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(Queue, "has_work", fail)
    async with broker.open() as worker:
        with trio.fail_after(PATIENCE):
            await worker.wait(0.005)
            assert not await worker.get(10, PLENTY)


async def test_the_looks_end_with_their_wait(broker, looks):
    async with broker.open() as worker:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker.wait, 0.001)
            await until(lambda: looks)
            nursery.cancel_scope.cancel()
        await worker.statistics()  # a look that had begun is over
        looks.clear()
        await trio.sleep(0.05)
    assert not looks


async def test_a_wait_of_no_time_ends_at_once(broker):
    async with broker.open() as worker:
        with trio.fail_after(PATIENCE):
            await worker.wait(0)


def test_in_virtual_time_a_wait_ends_after_its_timeout(broker):
    async def main():
        async with broker.open() as worker:
            await worker.wait(0.1)
        return trio.current_time()

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == 0.1
