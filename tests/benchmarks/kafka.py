from . import ours
from .brokers import fresh, open_brokers
from .harness import Comparison, Contender, Goal

BATCHES = "FastStream, batches of 500"


def comparisons():
    with open_brokers("Kafka") as brokers:
        broker = brokers["Kafka"]

        def faststream(name, count, handler):
            def measure(trial):
                ours.send(trial, broker(topic := fresh()))
                return trial.call("peer_faststream:kafka", broker.server.address, topic, handler)

            return Contender(name, count, measure)

        contenders = [
            ours.plain(broker),
            ours.keyed(broker),
            ours.awaiting(broker),
            faststream("FastStream", 2000, "count"),
            faststream(BATCHES, ours.COUNT, "count_batch"),
            faststream("FastStream, awaiting once", 2000, "await_once"),
        ]
        goals = [
            Goal(ours.PLAIN, "FastStream", 25),
            Goal(ours.PLAIN, BATCHES, 1),
            Goal(ours.AWAITING, "FastStream, awaiting once", 5),
            Goal(ours.KEYED, ours.PLAIN, 0.5),
        ]
        yield Comparison("Kafka", contenders, goals)
