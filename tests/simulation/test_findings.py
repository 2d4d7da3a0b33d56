"""What the simulator has found, each in its smallest form."""

import pytest
import trio

from nexus_trio import Supervision, TransportError, Worker, open_actor_system
from tests.support.messages import Order
from tests.support.workers import drain, left, send, started


async def fail_when_cancelled(error):
    try:
        await trio.sleep_forever()
    finally:
        raise error


async def poll(ctx):
    await fail_when_cancelled(TransportError("the broker is away"))


async def test_an_actor_that_always_restarts_does_not_escalate_at_the_deadline(
    autojump_clock, caplog
):
    async with open_actor_system() as system:
        system.spawn(poll, supervision=Supervision(max_restarts=None))
        system.shutdown(1)
    assert "failed, and it stops: TransportError: the broker is away" in caplog.text


async def test_an_actor_with_a_budget_of_restarts_does_escalate_at_the_deadline(autojump_clock):
    with pytest.raises(TransportError):  # noqa: PT012
        async with open_actor_system() as system:
            system.spawn(poll)
            system.shutdown(1)


async def test_a_message_that_fails_at_the_deadline_does_not_fail_the_worker(autojump_clock):
    worker = Worker("memory://")

    @worker.actor(Order)
    async def ship(ctx):
        async for _ in ctx:
            await fail_when_cancelled(OSError("no van"))

    await send(worker, [Order(1)])
    async with started(worker) as running:
        await trio.sleep(1)
        running.shutdown(1)
    assert running.statistics().failed_attempts == 1
    assert await left(worker) == {"delayed": 1}


async def test_a_recalled_message_does_not_overtake_the_one_that_failed_before_it(autojump_clock):
    worker, calls = Worker("memory://"), []

    @worker.handler(concurrency=2)
    async def ship(order: Order):
        calls.append(order.id)
        if len(calls) == 1:
            # The marks are set, and the receiver has yet to be woken for them.
            for entry in worker.endpoints["default"].options["broker"].leased.values():
                entry.holder.recalled = True
            raise OSError("no van")

    await send(worker, [Order(1), Order(2)], key="ann")
    await drain(worker)
    assert calls == [1, 1, 2]
