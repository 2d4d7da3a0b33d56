import attrs
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from nexus_trio import (
    ConfigurationError,
    LifecycleThresholds,
    LifecycleWatchdog,
    MessagesProcessed,
    WorkerRecyclingTriggered,
    open_actor_system,
)
from nexus_trio.lifecycle.memory import resident_memory
from nexus_trio.lifecycle.watchdog import AttemptsFailed
from tests.actors.kit import collect

NONE = LifecycleThresholds.none()


async def run_until_recycled(thresholds, *reports, **options):
    with trio.fail_after(10_000):
        async with open_actor_system() as system:
            ref = system.spawn(LifecycleWatchdog(thresholds, **options))
            for report in reports:
                await trio.sleep(1)
                await ref.tell(report)
            await system.wait_stopped()
    return trio.current_time(), system.shutdown_reason


@pytest.mark.parametrize("limit", [3600, 0.3, 7.25])
async def test_the_time_limit_fires_at_its_exact_moment(autojump_clock, limit):
    assert await run_until_recycled(NONE.with_time_limit(limit)) == (
        limit,
        f"uptime {limit} s reached the limit of {limit} s",
    )


async def test_uptime_counts_from_the_actors_start(autojump_clock):
    await trio.sleep(100)
    assert (await run_until_recycled(NONE.with_time_limit(60)))[0] == 160


async def test_reports_add_up_and_the_limit_fires_as_one_arrives(autojump_clock):
    assert await run_until_recycled(
        NONE.with_message_limit(10), MessagesProcessed(9), MessagesProcessed(1)
    ) == (2, "10 messages reached the limit of 10")


async def test_failed_attempts_have_a_limit_of_their_own(autojump_clock):
    assert await run_until_recycled(
        NONE.with_failure_limit(2), MessagesProcessed(9), AttemptsFailed(2)
    ) == (2, "2 failures reached the limit of 2")


@pytest.mark.parametrize(("options", "moment"), [({}, 10), ({"check_interval": 2}, 4)])
async def test_memory_is_read_once_an_interval(autojump_clock, options, moment):
    assert await run_until_recycled(
        NONE.with_memory_limit(100), memory_probe=iter([99, 100]).__next__, **options
    ) == (moment, "memory 100 bytes reached the limit of 100 bytes")


async def test_the_default_probe_reads_this_process(autojump_clock):
    moment, reason = await run_until_recycled(NONE.with_memory_limit(1).with_time_limit(5))
    assert moment == 5
    assert int(reason.split()[1]) == pytest.approx(resident_memory(), rel=0.2)


async def test_a_probe_that_raises_is_logged_and_resets_nothing(autojump_clock, caplog):
    limits = LifecycleThresholds(memory_limit_bytes=1, message_limit=8)
    assert await run_until_recycled(
        limits, *[MessagesProcessed(1)] * 8, memory_probe=lambda: 1 / 0
    ) == (8, "8 messages reached the limit of 8")
    assert "The memory probe failed: ZeroDivisionError" in caplog.text


async def test_without_limits_nothing_fires(autojump_clock):
    with pytest.raises(trio.TooSlowError):
        await run_until_recycled(NONE, MessagesProcessed(10**9), memory_probe=lambda: 2**60)


@pytest.mark.parametrize(("options", "end"), [({}, 11), ({"shutdown_timeout": 2}, 3)])
async def test_a_breach_is_logged_announced_and_counted_once(autojump_clock, caplog, options, end):
    caplog.set_level("INFO")
    events, reader = [], InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    async with open_actor_system(events.append, meter_provider=provider) as system:
        ref = system.spawn(
            LifecycleWatchdog(NONE.with_time_limit(1).with_message_limit(1), **options)
        )
        system.spawn(collect, [], 999).offer(1)
        await ref.wait_stopped()
        assert trio.current_time() == 1
        ref.offer(MessagesProcessed(1))
    reason = system.shutdown_reason
    assert trio.current_time() == end
    assert [e for e in events if isinstance(e, WorkerRecyclingTriggered)] == [
        WorkerRecyclingTriggered(reason)
    ]
    assert [r.levelname for r in caplog.records if reason in r.getMessage()] == ["INFO"]
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert (metric.name, metric.unit, metric.data.data_points[0].value) == (
        "nexus.messenger.worker.recycles",
        "{recycle}",
        1,
    )


async def test_a_limit_reached_during_a_shutdown_changes_nothing(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        system.spawn(LifecycleWatchdog(NONE.with_time_limit(1)))
        system.spawn(collect, seen, 99).offer(1)
    assert (seen, system.shutdown_reason) == ([1], "the block was left")


def test_thresholds_are_immutable_values():
    assert NONE.with_memory_limit(1).with_message_limit(2).with_time_limit(
        3
    ) == LifecycleThresholds(1, 2, 3)
    assert attrs.astuple(NONE) == (None,) * 4
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        NONE.message_limit = 1


@given(st.tuples(*[st.none() | st.integers(1, 5)] * 3), st.tuples(*[st.integers(0, 6)] * 3))
def test_limits_are_inclusive_and_the_first_in_precedence_is_named(limits, figures):
    words = ("memory", "messages", "uptime")
    reached = [
        w for w, limit, n in zip(words, limits, figures, strict=True) if limit and n >= limit
    ]
    reason = LifecycleThresholds(*limits).breach(**dict(zip(words, figures, strict=True)))
    assert [w for w in words if w in (reason or "")] == reached[:1]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: NONE.with_memory_limit("128M"), "memory_limit_bytes"),
        (lambda: NONE.with_time_limit(0), "time_limit"),
        (lambda: LifecycleWatchdog(100), "thresholds"),
        (lambda: LifecycleWatchdog(NONE, check_interval=0), "check_interval"),
    ],
)
def test_a_wrong_setting_is_named(make, name):
    with pytest.raises(ConfigurationError, match=name):
        make()
