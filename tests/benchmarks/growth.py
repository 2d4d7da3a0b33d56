"""What a worker costs with a great deal to do, and to start."""

import time

from . import ours
from .brokers import open_brokers
from .harness import Ceiling, Comparison, Contender, Goal


def first_message(trial, dsn):
    ours.send(trial, dsn)
    return trial.nexus_trio(
        "consume", ours.APP, "--limit", "1",
        BENCH_DSN=dsn, BENCH_HANDLER="time_start", BENCH_STARTED=time.monotonic(),
    )  # fmt: skip


def comparisons():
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
        yield Comparison("Backlog and start-up", contenders, goals, once=True)
