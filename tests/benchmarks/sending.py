"""One `send` at a time from each task, as a web server or a handler does it."""

import itertools

import trio

from tests.support.proxy import Proxy

from .brokers import open_brokers
from .harness import Comparison, Contender, Floor, Goal
from .meter import order, report

SECONDS = 3
FAR = "Redis 50 ms away"


def send_from(tasks):
    from .app import OrderPlaced, worker

    numbers = itertools.count()

    async def keep_sending(transport, until):
        while trio.current_time() < until:
            await transport.send(OrderPlaced(**order(next(numbers))))

    async def main():
        async with worker.connect() as transport:
            await transport.send(OrderPlaced(**order(0)))  # which makes the queue
            began = trio.current_time()
            async with trio.open_nursery() as nursery:
                for _ in range(tasks):
                    nursery.start_soon(keep_sending, transport, began + SECONDS)
            report(rate=next(numbers) / (trio.current_time() - began))

    trio.run(main)


def contender(name, new_dsn, tasks):
    return Contender(
        name, 0, lambda trial: trial.call("sending:send_from", tasks, BENCH_DSN=new_dsn())
    )


def comparisons():
    with (
        open_brokers("SQLite", "PostgreSQL", "Redis", "RabbitMQ", "Kafka") as brokers,
        Proxy((redis := brokers["Redis"]).server.port, delay=0.025) as proxy,
    ):
        queues = {**brokers, FAR: lambda: redis().replace(redis.server.address, proxy.address)}
        contenders = [
            contender(f"{name}: {label}", new_dsn, tasks)
            for name, new_dsn in queues.items()
            for label, tasks in (("1 task", 1), ("100 tasks", 100))
        ]
        goals = [
            Goal("SQLite: 100 tasks", "SQLite: 1 task", 10),
            Floor(f"{FAR}: 100 tasks", "rate", 1000),
        ]
        yield Comparison("Sending", contenders, goals, once=True, grid=True)
