"""Actors with no broker."""

import time

import psutil
import trio

from nexus_trio import EnqueueResult, open_actor_system

from .harness import Ceiling, Comparison, Contender, Goal
from .meter import Meter, report

BARE = "bare memory channel"


def tell(waiting):
    meter, accepted = Meter(), EnqueueResult.ACCEPTED

    async def count(ctx):
        seen = 0
        async for _ in ctx:
            seen += 1
        meter.tick(seen)

    async def main():
        async with open_actor_system() as system:
            ref = system.spawn(count)
            meter.tick()
            for number in range(meter.count - 1):
                if waiting or ref.offer(number) is not accepted:
                    await ref.tell(number)

    trio.run(main)


def bare():
    """Filled and drained with no checkpoint, but for one in every 256 messages."""

    async def main():
        meter, seen = Meter(), 0
        sender, receiver = trio.open_memory_channel(256)
        meter.tick()
        while seen < meter.count:
            for number in range(256):
                sender.send_nowait(number)
            await trio.lowlevel.checkpoint()
            for _ in range(256):
                receiver.receive_nowait()
                seen += 1
        meter.tick(seen)

    trio.run(main)


def ask():
    async def echo(ctx):
        async for message in ctx:
            ctx.reply(message)

    async def main():
        async with open_actor_system() as system:
            ref, meter = system.spawn(echo), Meter()
            while not meter.done:
                await ref.ask(1)
                meter.tick()

    trio.run(main)


def pykka(asking):
    from pykka import ThreadingActor

    class Echo(ThreadingActor):
        def on_receive(self, message):
            return message

    ref, meter = Echo.start(), Meter(exit_when_done=True)
    while asking:
        ref.ask(1)
        meter.tick()
    meter.tick()
    for number in range(meter.count - 2):
        ref.tell(number)
    ref.ask(0)
    meter.tick(meter.count - 1)


def idle_actors():
    from trio.testing import wait_all_tasks_blocked  # it would add to the others' peak memory

    async def idle(ctx):
        async for _ in ctx:
            pass

    async def main():
        count, process = Meter().count, psutil.Process()
        async with open_actor_system() as system:
            before, began = process.memory_info().rss, time.perf_counter()
            for _ in range(count):
                system.spawn(idle)
            await wait_all_tasks_blocked()
            spawned, size = time.perf_counter(), process.memory_info().rss - before
        report(
            kb_each=size / count / 1000,
            spawn_us=(spawned - began) / count * 1e6,
            stop_us=(time.perf_counter() - spawned) / count * 1e6,
        )

    trio.run(main)


def bare_tasks():
    """The least that an actor can be: a task with a nursery, waiting on a channel."""
    from trio.testing import wait_all_tasks_blocked

    async def idle(sender, receiver):
        async with trio.open_nursery():
            async for _ in receiver:
                pass

    async def main():
        count, process = Meter().count, psutil.Process()
        async with trio.open_nursery() as nursery:
            before = process.memory_info().rss
            for _ in range(count):
                nursery.start_soon(idle, *trio.open_memory_channel(1024))
            await wait_all_tasks_blocked()
            report(kb_each=(process.memory_info().rss - before) / count / 1000)
            nursery.cancel_scope.cancel()

    trio.run(main)


def comparisons():
    def contender(name, count, function, *args):
        return Contender(name, count, lambda trial: trial.call(f"local:{function}", *args))

    contenders = [
        contender("nexus-trio, tell", 500_000, "tell", True),
        contender("nexus-trio, offer", 500_000, "tell", False),
        contender("Pykka, tell", 200_000, "pykka", False),
        contender(BARE, 1_000_000, "bare"),
        contender("nexus-trio, ask", 30_000, "ask"),
        contender("Pykka, ask", 30_000, "pykka", True),
    ]
    goals = [
        Goal("nexus-trio, tell", "Pykka, tell", 2),
        Goal("nexus-trio, tell", BARE, 1 / 3),
        Goal("nexus-trio, offer", BARE, 1 / 3),
        Goal("nexus-trio, ask", "Pykka, ask", 1),
    ]
    yield Comparison("Local actors", contenders, goals)

    few, many = "5,000 actors", "50,000 actors"
    contenders = [
        contender(few, 5000, "idle_actors"),
        contender(many, 50_000, "idle_actors"),
        contender("50,000 bare tasks", 50_000, "bare_tasks"),
    ]
    # Ten times the actors would cost ten times as much for each, if the time were quadratic.
    goals = [Ceiling(many, "kb_each", 8), *(Goal(many, few, 2, f) for f in ("spawn_us", "stop_us"))]
    yield Comparison("Idle actors", contenders, goals, once=True)
