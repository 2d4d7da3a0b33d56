"""The main job, as a user runs it: `send --file`, then `consume --until-empty`."""

import json
import time

from .harness import Contender
from .meter import order

APP = "tests.benchmarks.app:worker"
COUNT = 100_000
PLAIN = "nexus-trio"
KEYED = "nexus-trio, concurrency 64, 1,000 keys"
AWAITING = "nexus-trio, awaiting once"
OBSERVED = "nexus-trio, metrics and 1% of traces"


def plain(broker, name=PLAIN, count=COUNT, **env):
    """`broker()` gives a fresh queue."""
    return Contender(name, count, lambda trial: consume(trial, broker(), **env))


def keyed(broker):
    def measure(trial):
        trial.call("ours:send_keyed", trial.count, 1000, BENCH_DSN=(dsn := broker()))
        return trial.nexus_trio(
            "consume", APP, "--until-empty", BENCH_DSN=dsn, BENCH_CONCURRENCY=64
        )

    return Contender(KEYED, COUNT, measure)


def awaiting(broker):
    return plain(broker, AWAITING, COUNT // 2, BENCH_HANDLER="await_once")


def observed(broker):
    return plain(
        broker, OBSERVED, OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console",
        OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.01",
    )  # fmt: skip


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


def send_keyed(count, keys):
    import trio

    from .app import OrderPlaced, worker

    async def main():
        async with worker.connect() as transport:
            orders = [OrderPlaced(**order(number)) for number in range(count)]
            await transport.send_many(orders, key=lambda each: each.order_id % keys)

    trio.run(main)
