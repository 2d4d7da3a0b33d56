"""What an existing application pays: for handlers on asyncio, and for a send that blocks."""

from . import ours
from .brokers import fresh, open_brokers
from .harness import Comparison, Contender, Goal
from .meter import Meter, order

APP = "tests.benchmarks.asyncio_app:worker"
QUERIES = 20_000  # a worker takes a second to learn how far to fetch ahead
SENDS = 8000
NO_OP, SEND, XADD = "nexus-trio on asyncio", "Producer.send", "bare redis-py XADD"


def send(dsn):
    from nexus_trio import Producer

    from .app import OrderPlaced

    with Producer(dsn) as producer:
        one_by_one(lambda number: producer.send(OrderPlaced(**order(number))))


def xadd(port, stream):
    import json

    from redis import Redis

    body = json.dumps(order(0))
    with Redis("127.0.0.1", port) as client:
        one_by_one(lambda number: client.xadd(stream, {"message": body}))


def one_by_one(send):
    meter = Meter()
    for number in range(meter.count):
        send(number)
        meter.tick()


def comparisons():
    with open_brokers("Redis", "PostgreSQL") as brokers:
        redis, database = brokers["Redis"], brokers["PostgreSQL"].server.url
        port = redis.server.port

        def in_a_worker(name, count, **env):
            def measure(trial):
                ours.send(trial, dsn := redis())
                return trial.nexus_trio("consume", APP, "--until-empty", BENCH_DSN=dsn, **env)

            return Contender(name, count, measure)

        def calling(name, count, target, *args, **env):
            def measure(trial):
                return trial.call(target, *args, BENCH_DSN=redis(), **env)

            return Contender(name, count, measure)

        def faststream(trial):
            trial.call("peer_faststream:fill_redis", port, stream := fresh())
            return trial.call("peer_faststream:redis", port, stream, "count")

        contenders = [in_a_worker(NO_OP, ours.COUNT), Contender("FastStream", 5000, faststream)]
        goals = [Goal(NO_OP, "FastStream", 10)]
        for slots in (1, 32):
            env = {"BENCH_DATABASE": database, "BENCH_CONCURRENCY": slots}
            with_it, without = f"asyncpg, concurrency {slots}", f"no worker, {slots} task(s)"
            contenders += [
                in_a_worker(with_it, QUERIES, **env),
                calling(without, QUERIES, "asyncio_app:without_a_worker", **env),
            ]
            goals.append(Goal(with_it, without, 0.7))
        contenders += [
            calling(SEND, SENDS, "applications:send", redis()),
            calling(XADD, SENDS, "applications:xadd", port, fresh()),
        ]
        yield Comparison("Applications", contenders, [*goals, Goal(SEND, XADD, 1 / 3)])
