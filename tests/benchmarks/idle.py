"""What a worker costs with nothing to do."""

import time
from functools import partial

import psutil

from tests.support.processes import Project

from . import ours
from .brokers import open_brokers
from .harness import ROOT, Ceiling, Comparison, Contender


def idle(broker, trial):
    with Project(trial.folder) as project:
        project.env.update(PYTHONPATH=str(ROOT), BENCH_DSN=broker())
        process = psutil.Process(project.start("consume", ours.APP).pid)
        project.wait_for("stderr", "Consuming")
        time.sleep(1.5)
        process.cpu_percent()
        time.sleep(10)  # CPU time is counted in steps of 10 ms, which is then 0.1%
        return {"core_percent": process.cpu_percent()}


def comparisons():
    with open_brokers("SQLite", "PostgreSQL", "Redis", "RabbitMQ", "Kafka") as brokers:
        contenders = [Contender(name, 0, partial(idle, each)) for name, each in brokers.items()]
        goals = [Ceiling(name, "core_percent", 0.99) for name in brokers]
        yield Comparison("An idle worker", contenders, goals, once=True)
