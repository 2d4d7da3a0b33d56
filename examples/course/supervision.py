"""Lesson 4: supervision. It writes supervision.svg in the current folder."""

import trio

from nexus_trio import Backoff, Supervision, open_actor_system
from nexus_trio.testing import record_timeline, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def divider(numbers):
    async for number in numbers:
        await trio.sleep(1)
        say(f"12 / {number} = {12 // number}")


async def keep_running(receive, restarts=3):
    while True:
        try:
            return await divider(receive)
        except Exception:
            if not restarts:
                raise
        restarts -= 1
        await trio.sleep(1)


async def plain():
    send, receive = trio.open_memory_channel(8)
    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(keep_running, receive)
        for number in (4, 0, 6, 3):
            await send.send(number)


async def ours():
    policy = Supervision(max_restarts=3, backoff=Backoff(delay=1, jitter=0))
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            ref = system.spawn(divider, name="divider", supervision=policy)
            for number in (4, 0, 6, 3):
                await ref.tell(number)
        say(f"dead letters: {system.dead_letters.recent}")
    return timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("supervision.svg", "Supervision")
