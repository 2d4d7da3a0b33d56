"""Sends that overlap share commits, and stay out of each other's way and of the workers'."""

import sqlite3
import threading
from contextlib import closing

import pytest
import trio
import trio.testing

from nexus_trio import Outgoing
from nexus_trio.transports import commits
from nexus_trio.transports.sqlite import connection, sends
from tests.support.brokers import PATIENCE, PLENTY, Note, assert_counts, notes, numbers, take
from tests.support.workers import until


async def trace(transport):
    """A list that gets "send" for each commit of sends, and "settle" for each ack or renewal."""
    events = []

    def note(statement):
        if statement == "PRAGMA synchronous = FULL":
            events.append("send")
        elif statement.startswith(("DELETE FROM nexus_m", "UPDATE OR FAIL nexus_messages SET ren")):
            events.append("settle")

    await transport._database.call(lambda db: db.set_trace_callback(note))
    return events


async def test_a_hundred_tasks_share_commits_and_each_keeps_its_order(broker):
    async def send_ten(task):
        for number in range(10):
            await transport.send(Note(number, str(task)), delay=3600 if number == 9 else 0)

    async with broker.open() as transport:
        events = await trace(transport)
        async with trio.open_nursery() as nursery:
            for task in range(100):
                nursery.start_soon(send_ten, task)
        assert len(events) <= 25
        await assert_counts(transport, ready=900, delayed=100)
        taken = await take(transport, 900)
    for task in range(100):
        assert numbers([d for d in taken if b'"%d"' % task in d.body]) == list(range(9))


@pytest.mark.parametrize("call", ["ack", "renew"])
@pytest.mark.parametrize(("tasks", "count"), [(100, 10), (1, 1000)])
async def test_an_ack_or_a_renewal_waits_for_one_commit_at_most(
    broker, monkeypatch, call, tasks, count
):
    for module in (sends, commits):
        monkeypatch.setattr(module, "COMMIT_MESSAGES", 20)
    async with broker.open() as transport:
        await transport.send(Note(0))
        held = await take(transport, 1)
        events = await trace(transport)
        async with trio.open_nursery() as nursery:
            for _ in range(tasks):
                nursery.start_soon(transport.send_many, notes(count))
            while not events:
                await trio.lowlevel.checkpoint()
            events.append("asked")
            assert not await getattr(transport, call)(held)
    assert events.index("settle") - events.index("asked") <= 2
    assert events.count("send") == 50


async def test_large_bodies_are_spread_over_commits_in_order(broker, monkeypatch):
    for module in (sends, commits):
        monkeypatch.setattr(module, "COMMIT_BYTES", 1000)
    bodies = [b"a" * 400, b"b" * 400, b"c" * 400, b"d" * 5000, b"e"]
    async with broker.open() as transport:
        events = await trace(transport)
        await transport.publish([Outgoing(body, {}) for body in bodies])
        assert len(events) == 4
        assert [delivery.body for delivery in await take(transport, 5)] == bodies


@pytest.mark.parametrize(
    "bad",
    [Outgoing(b"", {"x": object()}), Outgoing(b"", {}, sent_at="noon")],
    ids=["Python refuses", "SQLite refuses"],
)
async def test_a_bad_send_fails_whole_and_alone(broker, bad):
    failed = []

    async def send(number):
        good = Outgoing(b'{"number": %d}' % number, {"type": "Note"})
        try:
            await transport.publish([good, bad] if number == 7 else [good])
        except Exception:
            failed.append(number)

    async with broker.open() as transport:
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(send, number)
        assert failed == [7]
        assert sorted(numbers(await transport.get(100, PLENTY))) == [*range(7), *range(8, 20)]


@pytest.mark.parametrize("cancelled", [{0}, {3}, {0, 1, 2, 4}])
async def test_a_cancelled_send_harms_no_other(broker, cancelled):
    scopes = [trio.CancelScope() for _ in range(5)]
    ended = trio.Semaphore(0)

    async def send(number):
        with scopes[number]:
            await transport.send(Note(number))
        ended.release()

    async with broker.open() as transport, trio.open_nursery() as nursery:
        with closing(sqlite3.connect(broker.path, isolation_level=None)) as locker:
            locker.execute("BEGIN IMMEDIATE")
            for number in range(5):
                nursery.start_soon(send, number)
                await trio.testing.wait_all_tasks_blocked()
            for number in cancelled:
                scopes[number].cancel()
            for _ in cancelled:
                await ended.acquire()
        for _ in range(5 - len(cancelled)):
            await ended.acquire()
        assert numbers(await transport.get(10, PLENTY)) == sorted({*range(5)} - cancelled)


async def test_a_send_that_gives_up_on_the_lock_is_not_written_by_another(broker, monkeypatch):
    """As when a handler's send gives up, and the handler's rollback then frees the lock."""
    waits, unlocked, begin = threading.Event(), threading.Event(), connection.begin

    def begin_once_unlocked(db, urgency):
        waits.set()
        unlocked.wait(PATIENCE)
        begin(db, urgency)

    async def send(number):
        with scopes[number]:
            await transport.send(Note(number))
        unlocked.set()

    scopes = [trio.CancelScope(), trio.CancelScope()]
    async with broker.open() as transport:
        monkeypatch.setattr(connection, "begin", begin_once_unlocked)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, 0)
            nursery.start_soon(send, 1)
            await until(waits.is_set)
            for scope in scopes:  # the one that commits for both cannot leave the thread
                scope.cancel()
        written = [number for number, scope in enumerate(scopes) if not scope.cancelled_caught]
        assert len(written) == 1
        assert numbers(await transport.get(10, PLENTY)) == written
