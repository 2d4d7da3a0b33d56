"""Celery, acking late, with no results, events, gossip or logging.

It runs in one process, on the solo pool, or on gevent for calls that overlap. The prefork pool
would add a trip through a pipe to each message, and has the same one consumer.
"""

import time

from .meter import WAIT, Meter, fail_one_in_ten, order

PREFETCH = 500


def connect(url, queue, handler, concurrency=1):
    from celery import Celery  # after gevent's patches

    meter, app = Meter(exit_when_done=True), Celery(broker=url)
    app.conf.update(
        task_acks_late=True,
        task_ignore_result=True,
        task_default_queue=queue,
        worker_prefetch_multiplier=-(-PREFETCH // concurrency),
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
        meter.tick()

    return app, task


def fill(url, queue):
    app, task = connect(url, queue, "count")
    with app.producer_or_acquire() as producer:
        for number in range(Meter().count):
            task.apply_async([order(number)], producer=producer)


def consume(url, queue, handler, concurrency=1):
    if concurrency > 1:
        from gevent import monkey

        monkey.patch_all()
    app, _ = connect(url, queue, handler, concurrency)
    app.worker_main(
        [
            "worker", f"--pool={'gevent' if concurrency > 1 else 'solo'}",
            f"--concurrency={concurrency}", "--loglevel=CRITICAL",
            "--without-gossip", "--without-mingle", "--without-heartbeat",
        ]
    )  # fmt: skip


def fill_redis(port, queue):
    fill(f"redis://127.0.0.1:{port}", queue)


def redis(port, *arguments):
    consume(f"redis://127.0.0.1:{port}", *arguments)
