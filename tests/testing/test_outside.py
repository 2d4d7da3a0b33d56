"""asyncio handlers, producers, and real sockets and threads, in the test kit."""

import asyncio
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest
import trio

from nexus_trio import (
    AsyncProducer,
    DeadlockError,
    HandlerContext,
    LifecycleThresholds,
    RetryPolicy,
    Worker,
)
from nexus_trio._bridge import lockstep
from nexus_trio.testing import Faults, open_worker, real_waits, run, simulate
from tests.support.messages import Order, Refund

NOWHERE = "redis://127.0.0.1:1/orders"
DAY = 86_400


def set_patience(monkeypatch, seconds):
    for module in (lockstep, real_waits):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", seconds)


async def test_sleeps_retries_and_limits_of_a_year_pass_in_virtual_time(
    autojump_clock, monkeypatch
):
    set_patience(monkeypatch, 60)
    worker, calls = Worker(NOWHERE, loop="asyncio", retry=RetryPolicy(delay=60, jitter=0)), []

    @worker.handler(timeout=200 * DAY)
    async def ship(order: Order, ctx: HandlerContext):
        await asyncio.gather(asyncio.sleep(100 * DAY), asyncio.wait_for(asyncio.sleep(1), 5))
        calls.append(asyncio.get_running_loop().time())
        assert ctx.attempt == 2

    began = time.monotonic()
    async with open_worker(worker, thresholds=LifecycleThresholds(time_limit=365 * DAY)) as app:
        await app.send(Order(1))
        assert "uptime" in await app.wait_stopped()
    assert calls == [100 * DAY, 200 * DAY + 60]
    assert time.monotonic() - began < lockstep.PATIENCE_SECONDS, "it took a sleep for a socket"


async def history(producing):
    worker, seen = Worker(NOWHERE, loop="asyncio"), []
    producer = worker.async_producer()

    @worker.handler(concurrency=4)
    async def ship(order: Order, ctx: HandlerContext):
        await asyncio.sleep(order.id % 3)
        await (producer if producing else ctx).send(Refund(order.id))
        seen.append(order)

    @worker.handler(concurrency=2)
    def refund(refund: Refund):
        seen.append(refund)

    async with open_worker(worker, faults=Faults()) as app:
        for id in range(20):
            await app.send(Order(id))
        await app.wait_idle()
    assert len(set(seen)) == 40
    return repr(seen), str(app.timeline)


@pytest.mark.parametrize("producing", [False, True])
def test_one_seed_gives_one_history_on_asyncio(producing, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    histories = [run(lambda: history(producing), seed=seed % 4) for seed in range(16)]
    assert len(set(histories)) == 4
    simulate(lambda: history(producing), seeds=range(4, 16))


def test_a_deadlock_is_found_beside_an_idle_asyncio_loop():
    worker = Worker(NOWHERE, loop="asyncio")

    @worker.handler
    async def ship(order: Order): ...

    async def main():
        async with open_worker(worker) as app:
            await app.wait_stopped()

    with pytest.raises(DeadlockError):
        run(main)


@contextmanager
def slow_server(answers=True):
    """Echoes each byte after a real twentieth of a second."""

    def serve():
        with listener.accept()[0] as client:
            while data := client.recv(1):
                time.sleep(0.05)
                if answers:
                    client.send(data)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(serve)
        yield listener.getsockname()[1]


def ask_a_server(loop, port, in_lifespan):
    async def ask(stream):
        with anyio.fail_after(1):
            await stream.send(b"?")
            await stream.receive()

    @asynccontextmanager
    async def connected():
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            if in_lifespan:
                await ask(stream)
            yield stream

    worker = Worker(NOWHERE, loop=loop, lifespan=connected, retry=RetryPolicy(max_retries=0))

    @worker.handler(timeout=7200)
    async def ship(order: Order, ctx: HandlerContext):
        await ask(ctx.state)
        await anyio.sleep(3600)
        await ask(ctx.state)
        await anyio.to_thread.run_sync(time.sleep, 0.05)

    async def main():
        async with open_worker(worker) as app:
            await app.send(Order(1))
            await app.wait_idle()
            return [each.error for each in app.failed], trio.current_time()

    return run(main)


def test_the_clock_waits_for_real_sockets_and_threads(loop):
    with slow_server() as port:
        assert ask_a_server(loop, port, in_lifespan=True) == ([], 3600)


def test_the_clock_waits_for_a_handlers_own_producer(loop, tmp_path):
    worker = Worker(NOWHERE, loop=loop, retry=RetryPolicy(max_retries=0))

    @worker.handler
    async def ship(order: Order):
        async with AsyncProducer(f"sqlite:///{tmp_path}/queue.db") as producer:
            await producer.send(Refund(1))

    async def main():
        async with open_worker(worker) as app:
            await app.send(Order(1))
            await app.wait_idle()
            return app.handled, trio.current_time()

    assert run(main) == ([Order(1)], 0)


def test_it_waits_for_a_silent_socket_only_so_long(loop, monkeypatch):
    set_patience(monkeypatch, 1)
    with slow_server(answers=False) as port:
        assert ask_a_server(loop, port, in_lifespan=False) == (["TimeoutError"], 1)


async def test_a_workers_producers_send_to_memory_from_any_thread(loop, autojump_clock):
    worker, ids = Worker(NOWHERE, loop=loop), []
    producer, async_producer = worker.producer(), worker.async_producer()

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        ids.remove(ctx.envelope.message_id)

    def view():
        ids.append(producer.send(Order(1), delay=60))
        ids.append(asyncio.run(async_producer.send(Order(2))))

    async with open_worker(worker) as app:
        await app.wait_idle()
        thread = threading.Thread(target=view)
        thread.start()
        thread.join()  # as a web framework's test client does, which stops Trio meanwhile
        ids.append(producer.send(Order(3)))
        await app.wait_idle()
        assert (ids, trio.current_time()) == ([], 60)
        assert (app.sent, len(app.handled)) == ([Order(1), Order(2), Order(3)], 3)
    assert worker.stand_in is None
