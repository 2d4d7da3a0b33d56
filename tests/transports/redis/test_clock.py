"""Leases when the server's wall clock steps."""

from pathlib import Path

import pytest
import trio

from nexus_trio.transports.redis.clock import ServerClock
from tests.conftest import running
from tests.support.brokers import PLENTY, Note, Redis, take
from tests.support.redis_server import RedisServer
from tests.support.servers import Unavailable

HOUR = 3600
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)


def clock_after(*readings):
    """Each is our time and the server's."""
    clock = ServerClock()
    for ours, servers in readings:
        clock.note(servers, ours, ours)
    return clock


def test_with_no_step_a_lease_ends_on_time():
    assert clock_after((0, 1000), (5, 1005)).expired_before(30, 1005) == 975


def test_a_step_forward_does_not_count_towards_a_lease():
    readings = [(0, 1000), (5, 1005 + HOUR)]
    assert clock_after(*readings).expired_before(30, 0) == 975
    assert clock_after(*readings, (34, 1034 + HOUR)).expired_before(30, 0) == 1004
    assert clock_after(*readings, (36, 1036 + HOUR)).expired_before(30, 0) == 1006 + HOUR


def test_small_steps_all_the_time_only_put_the_end_off():
    clock = clock_after(*((second, 1000 + second * 1.25) for second in range(101)))
    assert clock.expired_before(30, 0) == 1000 + 70 * 1.25


def test_a_slow_answer_is_no_step():
    clock = clock_after((0, 1000))
    clock.note(1009, 1, 9)
    assert clock.steps_seen == 0


def test_a_new_worker_gives_holders_a_second_from_when_anyone_found_them_overdue():
    assert clock_after((0, 1000)).expired_before(30, 999.5) is None
    assert clock_after((0, 1000)).expired_before(30, 998) == 968


class SteppingServer(RedisServer):
    """libfaketime adds the offset in a file to its wall clock."""

    def __init__(self, folder):
        if FAKETIME is None:
            raise Unavailable("libfaketime is missing: apt-get install libfaketime")
        super().__init__(folder, persistent=False)
        self.step(0)

    def step(self, seconds):
        (self.folder / "next").write_text(f"{seconds:+}")
        (self.folder / "next").replace(self.folder / "offset")

    def environment(self):
        return {
            "LD_PRELOAD": f"{FAKETIME} libc.so.6",  # libc's malloc, as it clashes with jemalloc
            "FAKETIME_TIMESTAMP_FILE": str(self.folder / "offset"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }


@pytest.fixture
def stepping(tmp_path_factory):
    with running(SteppingServer, tmp_path_factory) as server:
        yield Redis(server)


async def assert_nothing_comes_for(seconds, transport):
    end = trio.current_time() + seconds
    while trio.current_time() < end:
        assert not await transport.get(1, PLENTY)
        await trio.sleep(0.02)


async def test_a_step_forward_takes_nothing_from_a_holder_that_is_frozen(stepping):
    async with stepping.open(redeliver_timeout=3) as holder, stepping.open() as other:
        await holder.send(Note(1))
        began = trio.current_time()
        await take(holder, 1)
        holder._bridge.call_now(holder.session.consumer._guarding.cancel)
        stepping.server.step(HOUR)
        [again] = await take(other, 1)
        assert again.suspect
        assert trio.current_time() - began >= 2.95


async def test_a_worker_that_starts_after_a_step_forward_takes_nothing(stepping):
    async with stepping.open() as holder:
        await holder.send(Note(1))
        held = await take(holder, 1)
        stepping.server.step(HOUR)
        async with stepping.open() as other:
            await assert_nothing_comes_for(1.8, other)
        assert not await holder.ack(held)


async def test_a_dead_holders_message_comes_back_after_a_step_back(stepping):
    async with stepping.open(redeliver_timeout=1) as doomed:
        await doomed.send(Note(1))
        await take(doomed, 1)
        doomed._bridge.call_now(doomed.session.consumer._guarding.cancel)
        stepping.server.step(-HOUR)
        async with stepping.open() as heir:
            [again] = await take(heir, 1)
        assert again.suspect


async def test_workers_that_each_live_for_a_moment_still_take_over(broker):
    id = broker.call("XADD", broker.stream, "*", "message", '{"body":"1"}')
    broker.call("XGROUP", "CREATE", broker.stream, broker.group, "$")
    dead = "dead:v2:nexus-trio:lease=30000"
    broker.call("XCLAIM", broker.stream, broker.group, dead, 0, id, "FORCE", "IDLE", 30_000)
    taken = []
    with trio.fail_after(30):
        while not taken:
            async with broker.open() as transport:
                await transport.ack(taken := await transport.get(1, PLENTY))
    assert broker.leftovers() == []
