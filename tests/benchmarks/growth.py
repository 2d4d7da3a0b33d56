"""What a worker costs with a great deal to do, with nothing to do, and to start."""

import time

import psutil

from tests.support.processes import Project

from . import ours
from .brokers import open_brokers
from .harness import ROOT, Ceiling, Contender, Goal, compare


def idle(trial, dsn):
    with Project(trial.folder) as project:
        project.env.update(PYTHONPATH=str(ROOT), BENCH_DSN=dsn)
        process = psutil.Process(project.start("consume", ours.APP).pid)
        project.wait_for("stderr", "Consuming")
        time.sleep(1.5)
        process.cpu_percent()
        time.sleep(6)
        return {"core_percent": process.cpu_percent()}


def first_message(trial, dsn):
    ours.send(trial, dsn)
    return trial.nexus_trio(
        "consume", ours.APP, "--limit", "1",
        BENCH_DSN=dsn, BENCH_HANDLER="time_start", BENCH_STARTED=time.monotonic(),
    )  # fmt: skip


def run(rounds):
    with open_brokers("SQLite") as brokers:
        small, large, start = "100,000 on SQLite", "1,000,000 on SQLite", "To the first message"
        sqlite = brokers["SQLite"]
        contenders = [
            ours.plain(sqlite, small),
            ours.plain(sqlite, large, 1_000_000),
            Contender(start, 1, lambda trial: first_message(trial, sqlite())),
        ]
        goals = [
            Goal(large, small, 0.9),
            Ceiling(large, "rss_mib", 120),
            Ceiling(start, "seconds", 0.5),
        ]
        compare("Backlog and start-up", contenders, goals, rounds)

    with open_brokers("SQLite", "PostgreSQL", "Redis", "RabbitMQ", "Kafka") as brokers:
        contenders = [
            Contender(name, 0, lambda trial, broker=broker: idle(trial, broker()))
            for name, broker in brokers.items()
        ]
        # Each is already an average over seconds, and does not vary as a rate does.
        compare("An idle worker", contenders, [Ceiling(n, "core_percent", 1) for n in brokers], 1)
