"""Virtual time stands still while a thread works."""

import time

import pytest
import trio

from nexus_trio._bridge.clock import hold_the_clock


async def work(seconds):
    with hold_the_clock():
        await trio.to_thread.run_sync(time.sleep, seconds)


async def test_the_clock_waits_for_the_last_of_overlapping_holds(autojump_clock):
    with trio.fail_after(1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, 0.01)
            nursery.start_soon(work, 0.05)
    assert trio.current_time() == 0
    await trio.sleep(3600)
    assert trio.current_time() == 3600


async def test_an_error_restores_the_users_threshold(mock_clock):
    mock_clock.autojump_threshold = 0.25
    with pytest.raises(ValueError, match="non-negative"):
        await work(-1)
    assert mock_clock.autojump_threshold == 0.25


async def test_a_real_clock_goes_on():
    start = trio.current_time()
    await work(0.01)
    assert trio.current_time() > start
