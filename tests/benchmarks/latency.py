"""From a send to the handler, on an idle worker. One plain producer serves both contenders."""

import json
import threading
import time
from contextlib import contextmanager
from functools import partial

from . import ours
from .brokers import fresh, open_brokers
from .harness import Comparison, Contender, Goal
from .meter import NOTE

COUNT = 500


@contextmanager
def trickling(trial, send, every=0.005):
    """One message wakes the worker. Once that has arrived, one follows `every` so often."""
    done = threading.Event()

    def trickle():
        while True:
            send({"order_id": 1, "note": f"{time.monotonic()} {NOTE[16:]}"})
            while not done.wait(every) and not (trial.folder / "consuming").exists():
                pass
            if done.is_set():
                return

    thread = threading.Thread(target=trickle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def nexus_trio(trial, dsn):
    return trial.nexus_trio("consume", ours.APP, BENCH_DSN=dsn, BENCH_HANDLER="time_arrival")


def on_redis(broker, trial, peer):
    from redis import Redis

    from .peer_faststream import wrap

    def send(order):
        message = json.dumps({"body": json.dumps(order), "headers": {}})
        client.xadd(stream, {"__data__": wrap(order)} if peer else {"message": message})

    with Redis("127.0.0.1", broker.server.port) as client:
        client.xgroup_create(stream := fresh(), "bench", "0", mkstream=True)
        with trickling(trial, send):
            if peer:
                return trial.call(
                    "peer_faststream:redis", broker.server.port, stream, "time_arrival"
                )
            return nexus_trio(trial, broker(stream))


def on_kafka(broker, trial, peer):
    from confluent_kafka import Producer

    address, topic = broker.server.address, fresh()
    producer = Producer({"bootstrap.servers": address, "linger.ms": 0})

    def send(order):
        producer.produce(topic, json.dumps(order))
        producer.flush()

    with trickling(trial, send):
        if peer:
            return trial.call("peer_faststream:kafka", address, topic, "time_arrival")
        return nexus_trio(trial, broker(topic))


def comparisons():
    with open_brokers("Redis", "Kafka") as brokers:
        contenders, goals = [], []
        for name, measure in (("Redis", on_redis), ("Kafka", on_kafka)):
            pair = f"nexus-trio on {name}", f"FastStream on {name}"
            for peer, title in enumerate(pair):
                contenders.append(
                    Contender(title, COUNT, partial(measure, brokers[name], peer=peer))
                )
            goals += [Goal(*pair, 1, figure) for figure in ("median_ms", "p99_ms")]
        yield Comparison("Latency", contenders, goals)
