"""Dramatiq on Redis, with a deep prefetch and no logging. Its only middleware is for retries."""

import logging
import os
import time

os.environ["dramatiq_queue_prefetch"] = "500"  # noqa: SIM112 (it reads this as it is imported)

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from redis import Redis

from .meter import WAIT, Meter, fail_one_in_ten, order

meter = Meter(exit_when_done=True)


def connect(port, queue, handler):
    retries = [Retries(min_backoff=1000)] if handler == "fail_some" else []
    broker = RedisBroker(client=Redis("127.0.0.1", port, max_connections=1000), middleware=retries)

    @dramatiq.actor(actor_name="order", queue_name=f"q{queue}", broker=broker)
    def actor(order):
        if handler == "wait":
            time.sleep(WAIT)
        elif handler == "send_on":
            broker.enqueue(actor.message(order).copy(queue_name="onward"))
        elif handler == "fail_some":
            fail_one_in_ten()
        meter.tick_in_thread()

    return broker, actor


def fill_redis(port, queue):
    _, actor = connect(port, queue, "count")
    for number in range(meter.count):
        actor.send(order(number))


def redis(port, queue, handler, concurrency=1):
    logging.disable()
    broker, _ = connect(port, queue, handler)
    dramatiq.Worker(broker, worker_threads=concurrency).start()
    time.sleep(600)
