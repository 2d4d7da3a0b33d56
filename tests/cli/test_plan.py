"""Jitter, stagger and forecasts."""

import math
import random
from itertools import pairwise

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from nexus_trio._util.backoff import chance
from nexus_trio.cli.fleet.plan import Forecast, limits_for
from nexus_trio.cli.running.settings import Settings


def plans(seed, count, first, limit=None, seconds=None, memory=None):
    settings = Settings(
        app="a:b", names=(), limit=limit, memory_limit=memory, time_limit=seconds,
        failure_limit=None, sleep=0.1, until_empty=False, shutdown_timeout=None,
        recycle_exit_code=0, processes=count, health=None, log_format="plain", symfony=None,
    )  # fmt: skip

    async def main():
        chance.set(random.Random(seed))
        return [limits_for(settings, place, first) for place in range(count)]

    return trio.run(main)


@given(st.integers(), st.integers(1, 16), st.booleans(), st.integers(1, 10**9))
def test_a_workers_limits_are_positive_and_never_above_those_asked_for(seed, count, first, limit):
    for plan in plans(seed, count, first, limit, limit, limit):
        for own in (plan.limit, plan.time_limit, plan.memory_limit):
            assert 0 < own <= limit
            assert first or own >= 0.9 * limit


@given(st.integers(), st.integers(2, 8))
def test_the_first_workers_recycle_at_well_spread_times(seed, count):
    times = [plan.time_limit for plan in plans(seed, count, True, seconds=1000)]
    assert all(a - b > 1000 / count / 10 for a, b in pairwise(times))


@given(st.integers(), st.integers(2, 16))
def test_later_workers_have_limits_of_their_own(seed, count):
    later = plans(seed, count, False, seconds=1000)
    assert len({plan.time_limit for plan in later}) == count
    assert {(plan.limit, plan.memory_limit) for plan in later} == {(None, None)}


def test_a_single_worker_keeps_its_exact_limits():
    [plan] = plans(0, 1, True, 200, 10, 2**20)
    assert (plan.limit, plan.time_limit, plan.memory_limit) == (200, 10, 2**20)


@given(st.integers(10, 90))
def test_steady_growth_is_forecast_exactly(seconds):
    forecast = Forecast(1000)
    for now in range(seconds + 1):
        forecast.add(now, 10 * now)
    assert forecast.seconds_left() == pytest.approx(100 - seconds)


@pytest.mark.parametrize("values", [[], [5], [0, 50], [0, *[900] * 10], [900, 800]])
def test_a_small_burst_or_a_level_figure_forecasts_nothing(values):
    forecast = Forecast(1000)
    for now, value in enumerate(values):
        forecast.add(now, value)
    assert forecast.seconds_left() == math.inf
