"""Dramatiq on Redis, with no middleware, one thread and a deep prefetch."""

import os
import time

os.environ["dramatiq_queue_prefetch"] = "500"  # noqa: SIM112 (it reads this as it is imported)

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from .meter import Meter, order

meter = Meter(exit_when_done=True)


def connect(port, queue):
    broker = RedisBroker(url=f"redis://127.0.0.1:{port}", middleware=[])
    actor = dramatiq.actor(
        lambda order: meter.tick(), actor_name="order", queue_name=f"q{queue}", broker=broker
    )
    return broker, actor


def fill_redis(port, queue):
    _, actor = connect(port, queue)
    for number in range(meter.count):
        actor.send(order(number))


def redis(port, queue, handler):
    broker, _ = connect(port, queue)
    dramatiq.Worker(broker, worker_threads=1).start()
    time.sleep(600)
