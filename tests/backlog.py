"""The on-call commands on a long queue, beside a sender. It is a part of `nox -s scale`."""

import os
import statistics
import subprocess
import time

import trio

from nexus_trio import Outgoing
from tests.support.brokers import Postgresql
from tests.support.fleet import Fleet, Job
from tests.support.processes import COMMAND

ROUNDS = 5
ANSWER_SECONDS, SEND_SECONDS = 1, 0.2
LOOKS = ["stats", "stats --by-type", "peek", "peek --type Rare"]
FULL_LOOKS = ["stats --by-type --full", "peek --type Rare --full"]
RARE = Outgoing(b"{}", {"type": "Rare"})


async def fill(transport, count, keys):
    """With keys, a worker has gone past the first half. The last message is of a rare type."""
    key = (lambda job: job.number % keys) if keys else None
    for numbers in range(count // 2), range(count // 2, count - 1):
        for first in range(0, len(numbers), 50_000):
            await transport.send_many(map(Job, numbers[first : first + 50_000]), key=key)
        if keys and 0 in numbers:
            await go_past_the_jobs(transport)
    await transport.publish([RARE])


async def go_past_the_jobs(transport):
    await transport.publish([RARE])
    while not (taken := await transport.get(1, 1, ["Job"])):
        await transport.wait(0.01, ["Job"])
    await transport.ack(taken)


def slowest_flush(path, is_over):
    """Of a file that no queue uses. It tells a disk that stalls from a sender that is blocked."""
    slowest = 0
    with open(path, "wb", buffering=0) as file:
        while not is_over():
            began = time.monotonic()
            file.write(b".")
            os.fsync(file)
            slowest = max(slowest, time.monotonic() - began)
            time.sleep(0.05)
    return slowest


def beside_a_sender(fleet, command):
    """The command's output, and the seconds of its whole run, the slowest send and flush."""

    def run():
        began = time.monotonic()
        result = subprocess.run(
            [*COMMAND, *command.split(), "jobs:worker"], cwd=fleet.project.folder,
            capture_output=True, text=True, check=False,
        )  # fmt: skip
        assert result.returncode == 0, result.stderr
        return result.stdout, time.monotonic() - began

    async def measure(transport):
        results, flushes, slowest = [], [], 0

        async def run_in_a_thread():
            results.extend(await trio.to_thread.run_sync(run))

        async def watch_the_disk():
            path = fleet.project.folder / "flushed"
            flushes.append(await trio.to_thread.run_sync(slowest_flush, path, lambda: results))

        await transport.send(Job(-1))  # it connects
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_in_a_thread)
            nursery.start_soon(watch_the_disk)
            while not results:
                began = time.monotonic()
                await transport.send(Job(-1))
                slowest = max(slowest, time.monotonic() - began)
                await trio.sleep(0.01)
        return *results, slowest, *flushes

    return fleet.call(measure)


def on_call(broker, project, count, keys=None):
    fleet = Fleet(project, broker.dsn)
    fleet.call(lambda transport: fill(transport, count, keys))
    if isinstance(broker, Postgresql):
        broker.sql("CHECKPOINT")
    os.sync()  # or sends would wait for the disk to catch up with the filling
    print(f"  {count:,} queued messages, {f'on {keys} keys' if keys else 'without keys'}:")

    def timed(command, rounds=1):
        runs = [beside_a_sender(fleet, command) for _ in range(rounds)]
        outputs, seconds, sends, flushes = zip(*runs, strict=True)
        print(
            f"    {command.removesuffix(' --format json'):26} {statistics.median(seconds):5.2f} s"
            f" ({max(seconds):.2f} at most), slowest send {max(sends) * 1000:3.0f} ms"
            f" and flush {max(flushes) * 1000:3.0f} ms"
            + (", a partial answer" if 'partial"' in outputs[-1] else ""),
            flush=True,
        )
        passed.append(max(sends) <= SEND_SECONDS)
        return outputs[-1], statistics.median(seconds)

    passed = []
    timed("stats --help", ROUNDS)  # it shows what starting Python and the machine's noise cost
    for command in LOOKS:
        passed.append(timed(f"{command} --format json", ROUNDS)[1] <= ANSWER_SECONDS)
    for command in FULL_LOOKS:
        output, _ = timed(f"{command} --format json")
        passed.append('"Rare"' in output and 'partial"' not in output)
    if broker.purges_by_type:
        passed.append(timed("purge --force --type Rare")[0] == "Removed 1 queued message\n")
    passed.append(int(timed("purge --force")[0].split()[1]) >= count - 1)
    return all(passed)
