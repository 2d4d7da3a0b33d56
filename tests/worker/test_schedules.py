import logging
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import attrs
import pytest
import trio

from nexus_trio import ConfigurationError, Endpoint, TransportError, Worker
from nexus_trio.testing import Faults, open_worker, simulate
from nexus_trio.worker.cron import Cron
from nexus_trio.worker.schedules import virtual_epoch
from tests.support.messages import Order
from tests.support.workers import drain, left, started

PARIS, DAY = ZoneInfo("Europe/Paris"), 86_400


@attrs.frozen
class Tick:
    due: datetime


def ticking(expression, dsn="memory://", **options):
    worker, seen = Worker(dsn), []

    @worker.schedule(expression, **options)
    def tick(due: datetime) -> Tick:
        return Tick(due.astimezone(UTC))

    @worker.handler
    async def note(tick: Tick):
        seen.append(tick.due)

    return worker, seen


def seconds(times):
    return [(each - datetime(2030, 1, 1, tzinfo=UTC)).total_seconds() for each in times]


@pytest.mark.parametrize("expression", ["30 2 * * *", "0,30 2 * * *", "15 30 2 * * *"])
async def test_a_year_has_one_run_for_each_time_whatever_the_clocks_do(autojump_clock, expression):
    worker, seen = ticking(expression, tz="Europe/Paris")
    async with open_worker(worker, now=datetime(2027, 1, 1, tzinfo=PARIS)):
        await trio.sleep(365 * DAY)
    local = [each.astimezone(PARIS) for each in seen]
    runs = Counter(each.date() for each in local)
    skipped = runs.pop(datetime(2027, 3, 28).date())
    assert (len(runs), set(runs.values()), skipped) == (364, {expression.count(",") + 1}, 1)
    assert [f"{each:%m-%d %H:%M}" for each in local if each.hour != 2] == ["03-28 03:00"]


@pytest.mark.parametrize(
    ("back", "missed"),
    [("2027-03-28T03:10+02:00", "03-28 03:00"), ("2027-10-31T02:10+01:00", "10-31 02:30")],
)
async def test_a_time_that_a_clock_change_moved_is_caught_up(autojump_clock, back, missed):
    worker, seen = ticking("30 2 * * *", tz="Europe/Paris")
    [schedule] = worker.schedules
    latest = schedule.cron.latest(datetime.fromisoformat(back).timestamp())
    assert (f"{schedule.cron.local(latest):%m-%d %H:%M}", seen) == (missed, [])


async def test_after_downtime_it_sends_the_latest_missed_time_once(autojump_clock):
    worker, seen = ticking("*/10 * * * * *")
    for up, down in (5, 10), (20, 40), (1, 3600), (1, 0):
        async with started(worker), started(worker):
            await trio.sleep(up)
        await trio.sleep(down)
    assert seconds(seen) == [10, 20, 30, 70, 3670]


async def test_an_outage_delays_times_and_a_long_one_counts_as_downtime(autojump_clock, caplog):
    worker, seen = ticking("*/10 * * * * *")

    async def refuse(send):
        raise TransportError("it is away")

    async with started(worker) as handle:
        for length in 34, 1000:
            handle.transports["default"].send_encoded = refuse
            await trio.sleep(length)
            del handle.transports["default"].send_encoded
            await trio.sleep_until((trio.current_time() + 20) // 10 * 10 + 1)
    times = seconds(seen)
    assert (times[:5], times[-1], len(times) < 15) == ([10, 20, 30, 40, 50], 1070, True)
    assert "The schedule tick cannot reach its broker" in caplog.text


async def test_a_worker_that_starts_after_an_outage_skips_no_time_of_another(autojump_clock):
    worker, seen = ticking("* * * * * *")

    async def refuse(send):
        raise TransportError("it is away")

    async with started(worker) as handle:
        handle.transports["default"].send_encoded = refuse
        await trio.sleep(20.5)
        del handle.transports["default"].send_encoded
        async with started(worker):
            await trio.sleep(10)
    assert sorted(seconds(seen)) == list(range(1, 31))


@pytest.mark.parametrize("has_sent_lately", [True, False])
async def test_no_time_is_skipped_on_its_way_to_another_endpoint(autojump_clock, has_sent_lately):
    endpoints = {"default": "memory://", "ticks": Endpoint("memory://", types=[Tick])}
    worker, seen, first = Worker(endpoints), [], 1 if has_sent_lately else 3

    @worker.schedule("* * * * * *")
    def tick(due):
        return Tick(due) if seconds([due]) >= [first] else None

    @worker.handler
    async def note(tick: Tick):
        seen.append(tick.due)

    async def refuse(send):
        raise TransportError("it is away")

    async def far_away(transport, there, back, send):
        await trio.sleep(there)
        ids = await type(transport).send_encoded(transport, send)
        await trio.sleep(back)
        return ids

    async with started(worker) as first_up:
        await trio.sleep(2.5)
        (transport := first_up.transports["ticks"]).send_encoded = refuse
        await trio.sleep(20)
        transport.send_encoded = partial(far_away, transport, 0.13, 0)
        async with started(worker) as next_up:
            transport = next_up.transports["ticks"]
            transport.send_encoded = partial(far_away, transport, 0, 0.2)
            await trio.sleep(30)
    assert sorted(seconds(seen)) == list(range(first, 53))


def test_crashes_neither_repeat_nor_miss_a_time(caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")

    async def main():
        worker, _ = ticking("* * * * *", "redis://127.0.0.1:1/ticks")
        async with open_worker(worker, faults=Faults(crashes=0.2)) as app:
            await trio.sleep(1230)
            await app.wait_idle()
        assert sorted(seconds(each.due for each in app.handled)) == list(range(60, 1201, 60))

    simulate(main, seeds=range(20))


async def test_a_function_that_raises_harms_no_other_time_or_schedule(autojump_clock, caplog):
    worker, seen = ticking("0 * * * *")

    @worker.schedule("30 * * * *")
    def flaky(due):
        return {0: lambda: 1 / 0, 1: lambda: None, 2: object}.get(due.hour, lambda: Tick(due))()

    async with started(worker):
        await trio.sleep(timedelta(hours=3.6).total_seconds())
    assert [each / 3600 for each in seconds(seen)] == [1, 2, 3, 3.5]
    assert [("flaky failed" in each) for each in caplog.messages] == [True, True]


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize("expression", ["10,40 15 0,2 * * *", "*/20 */30 * * * *", "15 0,2 * * *"])
def test_the_latest_time_is_the_last_of_those_that_came(zone, expression):
    cron = Cron(expression, zone)
    for day in "03-14", "03-27", "04-03", "10-02", "10-30", "11-07":
        due = cron.after(start := datetime.fromisoformat(f"2027-{day}T00:00Z").timestamp())
        while due < start + 1.2 * DAY:
            following = cron.after(due)
            assert {cron.latest(each) for each in (due, following - 0.5)} == {due}
            due = following


async def test_a_function_that_fails_on_one_worker_leaves_the_time_to_the_others(autojump_clock):
    def worker_with(broken):
        worker = Worker(endpoint)

        @worker.schedule("0 * * * *")
        def tick(due):
            return Tick(due) if not broken else 1 / 0

        return worker

    endpoint = Worker("memory://").endpoints["default"]
    async with started(healthy := worker_with(False)) as handle, started(worker_with(True)):
        transport = handle.transports["default"]

        async def far_away(send, original=transport.send_encoded):
            await trio.sleep(0.1)
            return await original(send)

        transport.send_encoded = far_away
        await trio.sleep(3.5 * 3600)
    assert await left(healthy) == {"ready": 3}


async def test_a_clock_that_was_ahead_is_named_as_the_cause_of_silence(autojump_clock, caplog):
    worker, seen = ticking("0 * * * *")
    async with started(worker):
        await trio.sleep(3601)
    virtual_epoch.set(virtual_epoch.get() - DAY)
    async with started(worker):
        await trio.sleep(DAY + 3600)
    assert seconds(seen) == [3600, 7200]
    [line] = caplog.messages
    assert "sends nothing until 2030-01-01T02:00:00+00:00" in line


async def test_a_message_goes_to_the_endpoint_of_its_type_whatever_the_annotation(autojump_clock):
    worker = Worker({"default": "memory://", "ticks": Endpoint("memory://", types=[Tick])})

    @worker.schedule("0 0 * * *")
    def tick(due):
        return Tick(due) if due.day % 2 else Order(1)

    async with started(worker), started(worker):
        await trio.sleep(5.5 * DAY)
    assert (await left(worker, "ticks"), await left(worker)) == ({"ready": 2}, {"ready": 3})


async def test_until_empty_does_not_wait_and_a_worker_may_have_only_schedules(autojump_clock):
    await drain(ticking("0 0 * * *")[0])
    assert trio.current_time() < 1
    worker = Worker({"default": "memory://", "ticks": Endpoint("memory://", types=[Tick])})

    @worker.schedule("0 0 * * *")
    def tick(due: datetime) -> Tick | None:
        return Tick(due)

    await drain(worker)
    async with started(worker):
        await trio.sleep(2.5 * DAY)
    assert await left(worker, "ticks") == {"ready": 2}


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        (["61 * * * *"], {}, "no cron expression.*Bad minute"),
        (["0 0 30 2 *"], {}, "no cron expression"),
        (["61 0 0 * * *"], {}, "no cron expression.*Bad second"),
        (["daily"], {}, "no cron expression"),
        ([5], {}, "no cron expression"),
        (["0 0 * * *"], {"tz": "Europe/Pariss"}, "no time zone"),
        (["0 0 * * *"], {"tz": "../etc"}, "no time zone"),
        (["0 0 * * *"], {"to": "other"}, "no endpoint 'other'"),
        (["0 0 * * *", "kafka://127.0.0.1:1/a"], {}, "keeps none.*outbox"),
    ],
)
def test_a_wrong_schedule_is_an_error_at_import(arguments, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        ticking(*arguments, **options)
