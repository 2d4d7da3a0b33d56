"""The timer outlives the kitchen that starts it: make the kitchen own it."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import run


async def timer(ctx):
    async for _ in ctx:
        pass


async def kitchen(ctx):
    ctx.system.spawn(timer, name="timer")
    async for _ in ctx:
        pass


def test_the_timer_stops_with_the_kitchen():
    async def main():
        async with open_actor_system() as system:
            ref = system.spawn(kitchen, name="kitchen")
            await trio.sleep(1)
            assert "timer" in str(system.tree())
            ref.stop()
            await ref.wait_stopped()
            assert "timer" not in str(system.tree())

    run(main)
