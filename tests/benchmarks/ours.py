"""The main job, as a user runs it: `send --file`, then `consume --until-empty`."""

import json
import time

from .meter import order

APP = "tests.benchmarks.app:worker"


def send(trial, dsn):
    with open(trial.folder / "orders.jsonl", "w") as file:
        file.writelines(json.dumps(order(number)) + "\n" for number in range(trial.count))
    trial.nexus_trio("send", APP, "OrderPlaced", "--file", "orders.jsonl", BENCH_DSN=dsn)


def consume(trial, dsn, **env):
    send(trial, dsn)
    return trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn, **env)


def whole_command(trial, dsn):
    """The same, timed from outside: start-up, the last ack and exit count too."""
    send(trial, dsn)
    started = time.perf_counter()
    trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn)
    return {"rate": trial.count / (time.perf_counter() - started)}
