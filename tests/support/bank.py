"""A small bank, as a user of the test kit would write it."""

import subprocess
import sys
from pathlib import Path

import attrs
import trio

from nexus_trio import HandlerContext, Worker
from nexus_trio.testing import Faults, open_worker


@attrs.frozen
class Deposit:
    id: int


def worker_for(function, **options):
    worker = Worker("kafka://bank.invalid/deposits?group=bank")
    worker.handler(**options)(function)
    return worker


async def deposit(worker, faults, count=30):
    async with open_worker(worker, faults=faults) as app:
        for id in range(count):
            await app.send(Deposit(id), key=id % 4)
        await app.wait_idle()
    return app


async def history(in_thread=False):
    async def credit(message: Deposit, ctx: HandlerContext):
        await trio.sleep(0.01)
        if message.id == 3 and ctx.attempt == 1:
            raise OSError("once")

    def credit_in_thread(message: Deposit, ctx: HandlerContext):
        if message.id < 4:
            ctx.send(Deposit(message.id + 100))

    worker = worker_for(credit_in_thread if in_thread else credit, concurrency=3)
    return str((await deposit(worker, Faults(crashes=0.1), count=12)).timeline)


def python(code, **options):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
