"""Lesson 6: testing an hour in a millisecond. It writes virtual_time.svg in the current folder."""

import attrs
import trio

from nexus_trio import LifecycleThresholds, RetryPolicy, Worker
from nexus_trio.testing import open_worker, run


def say(text):
    print(f"{trio.current_time():6.1f} s  {text}")


async def plain():
    with trio.move_on_after(3600):
        await trio.sleep_forever()
    say("the hour is over")


@attrs.frozen
class Charge:
    order: int


def make_worker():
    worker = Worker("sqlite:///payments.db", retry=RetryPolicy(delay=1, jitter=0))

    @worker.handler
    async def charge(message: Charge, ctx):
        await trio.sleep(1)
        if ctx.attempt < 3:
            raise ConnectionError("the bank is away")
        say(f"order {message.order} is charged on attempt {ctx.attempt}")

    return worker


async def ours():
    an_hour = LifecycleThresholds(time_limit=3600)
    async with open_worker(make_worker(), thresholds=an_hour) as app:
        await app.send(Charge(7))
        say(await app.wait_stopped())
    return app.timeline


if __name__ == "__main__":
    print("Plain Trio")
    run(plain)
    print("nexus-trio")
    run(ours).save("virtual_time.svg", "Testing an hour in a millisecond")
