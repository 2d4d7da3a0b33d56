"""The longest pause in handling while `--processes 1` replaces a worker that is slow to start."""

import subprocess
import tempfile
import uuid
from itertools import count, pairwise
from pathlib import Path

import trio

from nexus_trio import JsonSerializer, open_transport
from tests.support.fleet import Job
from tests.support.kafka_server import KafkaServer
from tests.support.processes import Project
from tests.support.redis_server import RedisServer

GOAL_SECONDS = 0.25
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


def run(rounds):
    print(f"\nLongest pause over two recycles (worst of {rounds})")
    with tempfile.TemporaryDirectory() as folder:
        report("SQLite", lambda name: f"sqlite:///{folder}/{name}.db", rounds, GOAL_SECONDS)
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as redis:
        report("Redis", lambda name: f"redis://{redis.address}/{name}/bench", rounds, GOAL_SECONDS)
    with (
        tempfile.TemporaryDirectory() as folder,
        KafkaServer(Path(folder), tuned_for_tests=False) as kafka,
    ):
        report("Kafka", lambda name: f"kafka://{kafka.address}/{name}?group={name}", rounds)


def report(name, dsn, rounds, goal=None):
    pause = max(longest_pause(dsn(uuid.uuid4().hex)) for _ in range(rounds))
    verdict = f" (goal {goal:g}: {'reached' if pause < goal else 'MISSED'})" if goal else ""
    print(f"  {name:8}{pause:7.3f} s{verdict}", flush=True)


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
