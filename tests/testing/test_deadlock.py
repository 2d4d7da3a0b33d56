import signal
import socket
import threading
import time

import pytest
import trio
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider

from nexus_trio import (
    DeadlockError,
    LifecycleThresholds,
    LifecycleWatchdog,
    Worker,
    open_actor_system,
)
from nexus_trio.testing import open_worker, run
from tests.support.bank import Deposit

worker = Worker("memory://")


@worker.actor(Deposit)
async def teller(ctx):
    async for _ in ctx:
        await trio.Event().wait()


async def get_stuck(**options):
    with pytest.raises(DeadlockError, match=r"(?s)teller.*Tasks:.*test_deadlock\.py"):  # noqa: PT012
        async with open_worker(worker, **options) as app:
            await app.send(Deposit(1))
            await app.wait_idle()


async def test_a_deadlock_fails_with_the_tree(autojump_clock):
    await get_stuck()


async def test_it_fails_on_a_real_clock_too():
    await get_stuck()


def test_within_run_it_is_the_block_that_fails():
    run(get_stuck)


async def test_memory_readings_do_not_hide_it(autojump_clock):
    await get_stuck(thresholds=LifecycleThresholds(memory_limit_bytes=2**50))


async def test_gauges_do_not_hide_it(autojump_clock, monkeypatch):
    provider = MeterProvider(shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    await get_stuck()
    assert trio.current_time() > 0  # the gauges did tick


def test_a_bare_run_fails_too():
    with pytest.raises(DeadlockError):
        run(trio.sleep_forever)


@pytest.mark.parametrize("memory", [None, 2**50])
async def test_a_long_sleep_is_no_deadlock(autojump_clock, memory):
    async with open_worker(worker, thresholds=LifecycleThresholds(memory_limit_bytes=memory)):
        await trio.sleep(60 if memory else 10**9)
    assert trio.current_time() >= 60


@pytest.mark.parametrize("probe", [None, lambda: int(trio.current_time() > 5000) * 2])
def test_waiting_for_a_memory_limit_is_no_deadlock(probe):
    async def main():
        async with open_actor_system() as system:
            limits = LifecycleThresholds(memory_limit_bytes=1)
            system.spawn(LifecycleWatchdog(limits, memory_probe=probe))
            await system.wait_stopped()
        return system.shutdown_reason

    assert "memory" in run(main)


def test_waiting_for_threads_is_no_deadlock():
    async def main():
        await trio.to_thread.run_sync(time.sleep, 0.05, limiter=trio.CapacityLimiter(1))
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        thread = threading.Timer(0.05, token.run_sync_soon, [done.set])
        thread.start()
        await done.wait()
        thread.join()
        return "woken"

    assert run(main) == "woken"


def test_waiting_for_a_socket_is_no_deadlock():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        thread = threading.Timer(0.2, theirs.send, [b"x"])
        thread.start()
        run(lambda: trio.lowlevel.wait_readable(ours))
        thread.join()
        assert ours.recv(1) == b"x"


def test_waiting_for_a_signal_is_no_deadlock():
    listening = threading.Event()

    def send():
        listening.wait()
        time.sleep(0.05)
        signal.raise_signal(signal.SIGUSR1)

    async def main():
        with trio.open_signal_receiver(signal.SIGUSR1) as signals:
            listening.set()
            try:
                return await anext(signals)
            finally:
                thread.join()

    thread = threading.Thread(target=send)
    thread.start()
    assert run(main) == signal.SIGUSR1
