"""Lesson 2: a channel is a mailbox. It writes mailbox.svg in the current folder."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import record_timeline, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def add_up(amounts):
    total = 0
    async for amount in amounts:
        await trio.sleep(1)
        total += amount
        say(f"the total is {total}")


async def plain():
    send, receive = trio.open_memory_channel(8)
    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(add_up, receive)
        for amount in (10, 20, 30, 40):
            await send.send(amount)
        say("all are sent")


async def ours():
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            till = system.spawn(add_up, name="till")
            for amount in (10, 20, 30, 40):
                await till.tell(amount)
            say("all are sent")
    return timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("mailbox.svg", "A channel is a mailbox")
