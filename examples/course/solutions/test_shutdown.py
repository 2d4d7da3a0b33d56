"""The goodbye is cancelled with the actor: give it up to 2 s of its own."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import run


async def session(ctx, say_goodbye):
    try:
        await trio.sleep_forever()
    finally:
        with trio.move_on_after(2) as scope:
            scope.shield = True
            await say_goodbye()


def test_the_goodbye_gets_two_seconds_and_no_more():
    async def slow_goodbye():
        await trio.sleep(60)

    async def main():
        async with open_actor_system() as system:
            system.spawn(session, slow_goodbye)
            system.shutdown(timeout=5)
        assert trio.current_time() == 5 + 2

    run(main)
