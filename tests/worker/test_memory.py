"""Large messages and the size of the process. A receiver holds 64 MiB at most."""

import gc
import logging
import weakref
from contextlib import nullcontext

import anyio
import pytest
import trio

from nexus_trio import Outgoing, RetryPolicy, Worker
from tests.support.brokers import Postgresql, Rabbit, Redis, Sqlite
from tests.support.fleet import Fleet
from tests.support.messages import Order, orders
from tests.support.processes import Project, peak_mib
from tests.support.workers import drain, send, started

SHAPES = {
    "headers": (5000, 0, {"note": "x" * 60_000}),
    "bodies": (24, 15 * 2**20, {}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "kind", [Sqlite, Postgresql, Redis, Rabbit], ids=lambda kind: kind.__name__.lower()
)
def test_a_worker_stays_under_250_mib(request, tmp_path, kind, shape):
    count, padding, headers = SHAPES[shape]
    broker = kind(request.getfixturevalue(kind.fixture))

    async def fill(transport):
        step = count // 24
        for first in range(0, count, step):
            numbers = range(first, min(first + step, count))
            bodies = [b'{"number": %d, "note": "%s"}' % (n, b"x" * padding) for n in numbers]
            await transport.publish([Outgoing(body, {"type": "Job", **headers}) for body in bodies])

    with Project(tmp_path) as project:
        work = f"await trio.sleep({0.2 if padding else 0.001})"
        fleet = Fleet(project, broker.dsn, work=work, options="concurrency=10")
        fleet.call(fill)
        worker = fleet.add()
        fleet.sent = count
        fleet.wait_for(count)
        assert peak_mib(worker) < 250


@pytest.mark.parametrize("kind", [Order, list[Order]], ids=["single", "batch"])
async def test_an_idle_worker_keeps_no_message_alive(loop, autojump_clock, kind):
    worker, seen = Worker("memory://", loop=loop), []

    async def work(message):
        seen.extend(map(weakref.ref, message if isinstance(message, list) else [message]))
        await anyio.sleep(20)  # so that a lease is renewed meanwhile

    work.__annotations__["message"] = kind
    worker.handler(concurrency=10)(work)
    await send(worker, orders(25))
    async with started(worker):
        await anyio.sleep(61)
        assert [reference() for reference in seen] == [None] * 25


@pytest.mark.parametrize("how", ["async", "def", "nursery", "timeout"])
async def test_a_failure_keeps_no_message_alive_until_a_collection(loop, how, caplog):
    worker, seen = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=0)), []

    def in_thread(order: Order):
        seen.append(weakref.ref(order))
        raise ValueError

    async def in_task(order: Order):
        seen.append(weakref.ref(order))
        if how == "timeout":
            await anyio.sleep_forever()
        async with trio.open_nursery() if how == "nursery" else nullcontext():
            raise ValueError

    worker.handler(timeout=0.01 if how == "timeout" else 60)(in_thread if how == "def" else in_task)
    caplog.set_level(logging.CRITICAL, "nexus_trio")  # a captured record would keep its error
    await send(worker, orders(5))
    gc.disable()
    try:
        await drain(worker)
        assert [reference() for reference in seen] == [None] * 5
    finally:
        gc.enable()
