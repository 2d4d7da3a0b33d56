import asyncio
import contextvars
import threading

import pytest
import trio

from nexus_trio._bridge.bridge import Bridge


def asyncio_threads():
    return [thread for thread in threading.enumerate() if thread.name == "nexus-trio asyncio"]


async def test_results_and_errors_come_back_and_no_context_goes_over():
    variable = contextvars.ContextVar("variable", default="unset")
    variable.set("set")
    async with Bridge() as bridge:
        assert await bridge.call(asyncio.sleep, 0, "result") == "result"
        assert bridge.call_now(variable.get) == "unset"
        with pytest.raises(ZeroDivisionError):
            bridge.call_now(divmod, 1, 0)


async def test_a_call_that_finishes_despite_cancellation_returns_its_result():
    async def stubborn():
        bridge.post_back(scope.cancel)
        for _ in range(2):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                continue
        return "record"

    async with Bridge() as bridge:
        with trio.CancelScope() as scope:
            result = await bridge.call(stubborn)
    assert result == "record"


async def test_closing_fails_its_own_calls_only_and_the_last_close_ends_the_thread():
    started = trio.Event()

    async def forever():
        bridge.post_back(started.set)
        await asyncio.Event().wait()

    async def wait():
        with pytest.raises(trio.ClosedResourceError):
            await bridge.call(forever)

    async with Bridge() as other:
        async with trio.open_nursery() as nursery, Bridge() as bridge:
            nursery.start_soon(wait)
            await started.wait()
            assert len(asyncio_threads()) == 1
        assert await other.call(asyncio.sleep, 0, "alive") == "alive"
    assert asyncio_threads() == []


def test_a_forgotten_bridge_ends_with_the_run():
    async def forget():
        Bridge()

    trio.run(forget)
    assert asyncio_threads() == []
