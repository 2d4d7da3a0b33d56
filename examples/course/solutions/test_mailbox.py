"""The account loses deposits: make it handle one at a time."""

import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import run


async def account(ctx, ledger):
    async def deposit(amount):
        before = ledger["balance"]
        await trio.sleep(1)
        ledger["balance"] = before + amount

    async for amount in ctx:
        await deposit(amount)


def test_no_deposit_is_lost():
    async def main():
        ledger = {"balance": 0}
        async with open_actor_system() as system:
            ref = system.spawn(account, ledger)
            for amount in (10, 20, 30):
                await ref.tell(amount)
            await trio.sleep(10)
        assert ledger["balance"] == 60

    run(main)
