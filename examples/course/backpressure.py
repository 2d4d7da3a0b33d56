"""Lesson 3: backpressure. It writes backpressure.svg in the current folder."""

import trio

from nexus_trio import Mailbox, open_actor_system
from nexus_trio.testing import record_timeline, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def printer(pages):
    async for _ in pages:
        await trio.sleep(2)


async def plain():
    send, receive = trio.open_memory_channel(2)
    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(printer, receive)
        for page in range(1, 7):
            await trio.sleep(0.5)
            await send.send(page)
            say(f"page {page} is sent")


async def writer(ctx, output):
    async for page in ctx:
        await trio.sleep(0.5)
        await output.tell(page)
        say(f"page {page} is sent")


async def ours():
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            output = system.spawn(printer, name="printer", mailbox=Mailbox(capacity=2))
            ref = system.spawn(writer, output, name="writer")
            for page in range(1, 7):
                await ref.tell(page)
    return timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("backpressure.svg", "Backpressure")
