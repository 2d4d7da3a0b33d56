"""A crash can deliver a deposit twice: credit each one once."""

import attrs

from nexus_trio import Worker
from nexus_trio.testing import Faults, open_worker, simulate


@attrs.frozen
class Deposit:
    id: int
    amount: int


def make_worker(ledger):
    worker = Worker("memory://")

    @worker.handler
    async def credit(deposit: Deposit):
        if all(entry.id != deposit.id for entry in ledger):
            ledger.append(deposit)

    return worker


def test_each_deposit_is_credited_once():
    async def main():
        ledger = []
        async with open_worker(make_worker(ledger), faults=Faults()) as app:
            for number in range(20):
                await app.send(Deposit(number, 5))
            await app.wait_idle()
        assert sum(deposit.amount for deposit in ledger) == 100

    simulate(main, seeds=range(30))
