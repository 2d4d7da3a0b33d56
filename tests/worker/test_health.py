"""`handle.health()` and `handle.metrics()`, in virtual time."""

import anyio
import attrs
import pytest
import trio

from nexus_trio import HealthState, TransportError, Worker
from nexus_trio.transports.memory import MemoryTransport
from tests.support.workers import send, sleep_through_cancellation, started


@attrs.frozen
class Job:
    seconds: float = 0


def sleeper(dsn="memory://", **options):
    worker = Worker(dsn)

    @worker.handler(**options)
    async def work(job: Job):
        await anyio.sleep(job.seconds)

    return worker


def verdict(handle):
    health = handle.health()
    return health.state, health.live, health.ready


async def states_over(handle, seconds):
    states = set()
    for _ in range(100):
        await anyio.sleep(seconds / 100)
        states.add(handle.health().state)
    return states


async def test_a_worker_is_idle_then_working_then_stopping(autojump_clock):
    async with started(sleeper(timeout=60), poll_interval=5) as handle:
        assert await states_over(handle, 200) == {HealthState.IDLE}
        assert verdict(handle) == (HealthState.IDLE, True, True)
        await handle.send(Job(5))
        await anyio.sleep(1)
        assert verdict(handle) == (HealthState.WORKING, True, True)
        handle.shutdown(reason="a deploy")
        assert verdict(handle) == (HealthState.STOPPING, True, False)
        assert handle.health().reason == "a deploy"


@pytest.mark.parametrize(("silent", "reason"), [(False, "refused"), (True, "no answer for")])
async def test_a_broker_is_away_until_it_answers_again(autojump_clock, monkeypatch, silent, reason):
    back, get = trio.Event(), MemoryTransport.get

    async def failing(*args):
        if silent:
            await back.wait()
        if not back.is_set():
            raise TransportError("refused")
        return await get(*args)

    monkeypatch.setattr(MemoryTransport, "get", failing)
    async with started(sleeper(timeout=1)) as handle:
        await anyio.sleep(20)
        assert verdict(handle) == (HealthState.BROKER_AWAY, True, False)
        assert reason in handle.health().troubles["default"]
        back.set()
        await anyio.sleep(10)
        assert verdict(handle) == (HealthState.IDLE, True, True)


async def test_a_handler_that_ignores_its_timeout_is_stalled(loop, autojump_clock):
    worker = Worker("memory://", loop=loop)

    @worker.handler(timeout=10)
    async def deaf(job: Job):
        await sleep_through_cancellation(30)

    async with started(worker) as handle:
        await handle.send(Job())
        await anyio.sleep(16)
        assert verdict(handle) == (HealthState.STALLED, False, False)
        assert "deaf" in handle.health().reason


async def test_an_actor_that_keeps_a_message_is_stalled_until_it_goes_on(autojump_clock):
    worker = Worker("memory://")

    @worker.actor(Job)
    async def keeper(ctx):
        async for job in ctx:
            await anyio.sleep(job.seconds)

    async with started(worker, poll_interval=5) as handle:
        await anyio.sleep(700)  # time spent idle does not count
        await handle.send(Job(700))
        assert await states_over(handle, 590) == {HealthState.WORKING}
        await anyio.sleep(20)
        assert verdict(handle) == (HealthState.STALLED, False, False)
        await anyio.sleep(100)
        assert verdict(handle) == (HealthState.IDLE, True, True)


@pytest.mark.parametrize(
    ("options", "seconds"), [({"timeout": 60}, 59), ({"timeout": 1, "rate_limit": 0.02}, 0)]
)
async def test_a_slow_or_rate_limited_handler_is_not_stalled(autojump_clock, options, seconds):
    worker = sleeper(**options)
    await send(worker, [Job(seconds)] * 6)
    async with started(worker, poll_interval=5) as handle:
        assert await states_over(handle, 200) == {HealthState.WORKING}


async def test_a_batch_that_waits_to_fill_is_not_stalled(loop, autojump_clock):
    worker = Worker("memory://", loop=loop)

    @worker.handler(timeout=1, batch_wait=60)
    async def work(jobs: list[Job]):
        await trio.lowlevel.checkpoint()

    async with started(worker, poll_interval=5) as handle:
        await handle.send(Job())
        assert await states_over(handle, 50) == {HealthState.WORKING}


async def test_like_endpoints_have_series_of_their_own(autojump_clock):
    worker = sleeper({"a": "memory://", "b": "memory://"})
    await send(worker, [Job(2)] * 2, to="a")
    await send(worker, [Job(2)], to="b")
    async with started(worker, measure=True) as handle:
        await anyio.sleep(10)
        metrics = handle.metrics()
    consumed = [m for m in metrics if m.name == "nexus.messenger.messages.consumed"]
    assert {m.attributes["nexus.endpoint"]: m.value for m in consumed} == {"a": 2, "b": 1}
    [duration] = [m for m in metrics if m.kind == "histogram"]
    assert (duration.value, sum(duration.buckets)) == (pytest.approx(6), 3)


async def test_a_suspect_that_waits_for_the_broker_is_not_stalled(autojump_clock, monkeypatch):
    async def refuse(*args):
        raise TransportError("refused")

    worker = sleeper(timeout=1)
    await send(worker, [Job()])
    async with worker.connect() as dead:
        await dead.get(1, 1000)
        await anyio.sleep(dead.lease + 1)
        monkeypatch.setattr(MemoryTransport, "record_attempts", refuse)
        async with started(worker, poll_interval=5) as handle:
            await anyio.sleep(1)
            assert HealthState.STALLED not in await states_over(handle, 50)
            assert handle.statistics().processed == 0


@pytest.mark.parametrize("call", ["statistics", "get"])
async def test_the_lag_is_absent_while_the_broker_is_silent(autojump_clock, monkeypatch, call):
    def lags():
        return [each.value for each in handle.metrics() if each.name == "nexus.messenger.lag"]

    back, real = trio.Event(), getattr(MemoryTransport, call)

    async def silent(*args):
        await back.wait()
        return await real(*args)

    async with started(sleeper(), measure=True) as handle:
        await anyio.sleep(1)
        assert lags() == [0]
        monkeypatch.setattr(MemoryTransport, call, silent)
        await handle.send(Job())
        await anyio.sleep(21)
        assert lags() == []
        back.set()
        await anyio.sleep(21)
        assert lags() == [0]
