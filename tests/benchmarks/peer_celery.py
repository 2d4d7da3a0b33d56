"""Celery, acking late, with no results, events, gossip or logging.

Like every contender it has one process, which rules out the prefork pool. Its consumer makes
several round trips to Redis for each message, so more than a few threads gain nothing.
"""

import time

from .meter import WAIT, Meter, fail_one_in_ten, order

PREFETCH = 500
CONCURRENCY = {"solo": 1, "threads": 20, "gevent": 20}


def connect(url, queue, handler, concurrency=1):
    from celery import Celery  # after gevent's patches

    meter, app = Meter(exit_when_done=True), Celery(broker=url)
    app.conf.update(
        task_acks_late=True,
        task_ignore_result=True,
        task_default_queue=queue,
        worker_prefetch_multiplier=PREFETCH // concurrency,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        broker_pool_limit=concurrency + 1,
    )
    retries = {"autoretry_for": [ConnectionError], "default_retry_delay": 1}

    @app.task(name="order", typing=False, **(retries if handler == "fail_some" else {}))
    def task(order):
        if handler == "wait":
            time.sleep(WAIT)
        elif handler == "send_on":
            task.apply_async([order], queue="onward")
        elif handler == "fail_some":
            fail_one_in_ten()
        meter.tick_in_thread()

    return app, task


def fill(url, queue):
    app, task = connect(url, queue, "count")
    with app.producer_or_acquire() as producer:
        for number in range(Meter().count):
            task.apply_async([order(number)], producer=producer)


def consume(url, queue, handler, pool="solo"):
    if pool == "gevent":
        from gevent import monkey

        monkey.patch_all()
    app, _ = connect(url, queue, handler, concurrency := CONCURRENCY[pool])
    app.worker_main(
        [
            "worker", f"--pool={pool}", f"--concurrency={concurrency}", "--loglevel=CRITICAL",
            "--without-gossip", "--without-mingle", "--without-heartbeat",
        ]
    )  # fmt: skip


def fill_redis(port, queue):
    fill(f"redis://127.0.0.1:{port}", queue)


def redis(port, *arguments):
    consume(f"redis://127.0.0.1:{port}", *arguments)
