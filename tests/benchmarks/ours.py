"""The main job, as a user runs it: `send --file`, then `consume --until-empty`."""

import json
import time

from .harness import Contender
from .meter import order

APP = "tests.benchmarks.app:worker"
KEYED = "nexus-trio, concurrency 64, 1,000 keys"


def send(trial, dsn):
    with open(trial.folder / "orders.jsonl", "w") as file:
        file.writelines(json.dumps(order(number)) + "\n" for number in range(trial.count))
    trial.nexus_trio("send", APP, "OrderPlaced", "--file", "orders.jsonl", BENCH_DSN=dsn)


def consume(trial, dsn, **env):
    send(trial, dsn)
    return trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn, **env)


def consume_keyed(trial, dsn, keys, **env):
    trial.call("ours:send_keyed", trial.count, keys, BENCH_DSN=dsn)
    return trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn, **env)


def send_keyed(count, keys):
    import trio

    from .app import OrderPlaced, worker

    async def main():
        async with worker.connect() as transport:
            orders = [OrderPlaced(**order(number)) for number in range(count)]
            await transport.send_many(orders, key=lambda each: each.order_id % keys)

    trio.run(main)


def keyed_contender(dsn):
    """Its goal is half the rate without keys and concurrency. `dsn()` gives a fresh queue."""
    return Contender(KEYED, 100_000, lambda t: consume_keyed(t, dsn(), 1000, BENCH_CONCURRENCY=64))


def whole_command(trial, dsn):
    """The same, timed from outside: start-up, the last ack and exit count too."""
    send(trial, dsn)
    started = time.perf_counter()
    trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn)
    return {"rate": trial.count / (time.perf_counter() - started)}
