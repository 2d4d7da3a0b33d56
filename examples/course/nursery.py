"""Lesson 1: a nursery owns its tasks. It writes nursery.svg in the current folder."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import record_timeline, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def cook(dish, seconds):
    await trio.sleep(seconds)
    say(f"{dish} is ready")


async def plain():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cook, "soup", 2)
        nursery.start_soon(cook, "roast", 5)
    say("the block is over")


async def station(ctx, seconds):
    async for dish in ctx:
        await cook(dish, seconds)


async def kitchen(ctx):
    stove = ctx.spawn(station, 2, name="stove")
    oven = ctx.spawn(station, 5, name="oven")
    async for dish in ctx:
        await (oven if dish == "roast" else stove).tell(dish)


async def ours():
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            ref = system.spawn(kitchen, name="kitchen")
            await ref.tell("soup")
            await ref.tell("roast")
        say("the block is over")
    return timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("nursery.svg", "A nursery owns its tasks")
