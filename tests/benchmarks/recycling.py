"""The longest pause in handling while `--processes 1` replaces a worker that is slow to start."""

import subprocess
import tempfile
from itertools import count, pairwise
from pathlib import Path

import trio

from nexus_trio import JsonSerializer, open_transport
from tests.support.fleet import Job
from tests.support.processes import Project

from .brokers import open_brokers
from .harness import Ceiling, Comparison, Contender

APP = """
    import contextlib, os, time
    import attrs, trio
    from nexus_trio import Worker

    @attrs.frozen
    class Job:
        number: int

    @contextlib.asynccontextmanager
    async def lifespan():
        await trio.sleep(3)
        yield

    worker = Worker({dsn!r}, lifespan=lifespan)
    record = os.open("handled", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @worker.handler
    async def work(job: Job) -> None:
        os.write(record, b"%f %d\\n" % (time.monotonic(), os.getpid()))
"""


def comparisons():
    with open_brokers("SQLite", "Redis", "Kafka") as brokers:
        contenders = [
            Contender(name, 0, lambda _, dsn=dsn: {"seconds": longest_pause(dsn())})
            for name, dsn in brokers.items()
        ]
        goals = [Ceiling(name, "seconds", 0.25) for name in ("SQLite", "Redis")]
        yield Comparison("The longest pause at a recycle", contenders, goals)


def longest_pause(dsn):
    with tempfile.TemporaryDirectory() as folder, Project(Path(folder)) as project:
        project.write("jobs.py", APP.format(dsn=dsn))
        parent = project.start(
            "consume", "jobs:worker", "--processes", "1", "--time-limit", "10",
            stdout=subprocess.DEVNULL,
        )  # fmt: skip
        trio.run(send_until_two_recycles_are_over, project, dsn)
        times = sorted(float(when) for when in project.read("handled").split()[::2])
        parent.terminate()
        parent.wait(60)
    return max(b - a for a, b in pairwise(times))


async def send_until_two_recycles_are_over(project, dsn):
    async with open_transport(dsn, JsonSerializer(Job)) as transport:
        with trio.fail_after(120), trio.CancelScope() as load:
            for number in count():
                await transport.send(Job(number), key=str(number % 100))
                await trio.sleep(0.005)
                if number % 100 == 0 and len(set(project.read("handled").split()[1::2])) > 2:
                    load.deadline = min(load.deadline, trio.current_time() + 1)
