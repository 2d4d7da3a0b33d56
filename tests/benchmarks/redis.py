from tests.support import symfony

from . import ours
from .brokers import fresh, open_brokers
from .harness import Comparison, Contender, Goal

BARE = "bare redis.asyncio, batches of 500"
BATCHES = "FastStream, batches of 500"


def comparisons():
    with open_brokers("Redis") as brokers:
        broker = brokers["Redis"]
        port = broker.server.port

        def bare(trial):
            ours.send(trial, broker(stream := fresh()))
            return trial.call("redis_bare:consume", port, stream, "bench")

        def peer(name, module, count, handler="count"):
            def measure(trial):
                trial.call(f"{module}:fill_redis", port, stream := fresh())
                return trial.call(f"{module}:redis", port, stream, handler)

            return Contender(name, count, measure)

        contenders = [
            ours.plain(broker),
            ours.keyed(broker),
            ours.awaiting(broker),
            ours.observed(broker),
            Contender(BARE, ours.COUNT, bare),
            peer("FastStream", "peer_faststream", 5000),
            peer(BATCHES, "peer_faststream", 50_000, "count_batch"),
            peer("FastStream, awaiting once", "peer_faststream", 5000, "await_once"),
            peer("taskiq", "peer_taskiq", 5000),
            peer("taskiq, awaiting once", "peer_taskiq", 5000, "await_once"),
            peer("Dramatiq", "peer_dramatiq", 5000),
            peer("Celery", "peer_celery", 2000),
            symfony.contender(broker, 5000),
        ]
        goals = [
            *(Goal(ours.PLAIN, name, 20) for name in ("FastStream", "taskiq", "Dramatiq")),
            Goal(ours.PLAIN, "Celery", 20),
            Goal(ours.PLAIN, "Symfony", 15),
            Goal(ours.PLAIN, BATCHES, 1),
            Goal(ours.PLAIN, BARE, 0.8),
            *(
                Goal(ours.AWAITING, f"{name}, awaiting once", 5)
                for name in ("FastStream", "taskiq")
            ),
            Goal(ours.KEYED, ours.PLAIN, 0.5),
            Goal(ours.OBSERVED, ours.PLAIN, 0.7),
        ]
        yield Comparison("Redis", contenders, goals)
