"""Pages go missing when the printer is busy: print them all."""

import trio

from nexus_trio import Mailbox, open_actor_system
from nexus_trio.testing import run


async def write(output, pages):
    for page in pages:
        await output.tell(page)


def test_every_page_is_printed():
    printed = []

    async def printer(ctx):
        async for page in ctx:
            await trio.sleep(2)
            printed.append(page)

    async def main():
        async with open_actor_system() as system:
            await write(system.spawn(printer, mailbox=Mailbox(capacity=2)), range(10))

    run(main)
    assert printed == list(range(10))
