"""Lesson 5: shutdown as a deadline. It writes shutdown.svg in the current folder."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import record_timeline, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def uploader(files):
    async for file in files:
        await trio.sleep(2)
        say(f"{file} is uploaded")


async def plain():
    send, receive = trio.open_memory_channel(8)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(uploader, receive)
        for file in "abcd":
            await send.send(file)
        await trio.sleep(1)
        send.close()
        nursery.cancel_scope.deadline = trio.current_time() + 4
    say("stopped")


async def ours():
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            ref = system.spawn(uploader, name="uploader")
            for file in "abcd":
                await ref.tell(file)
            await trio.sleep(1)
            system.shutdown(timeout=4)
        say(f"stopped, with dead letters {system.dead_letters.recent}")
    return timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("shutdown.svg", "Shutdown as a deadline")
