"""huey on SQLite with no results and one worker thread, which is its fastest."""

import os

from huey import SqliteHuey

from .meter import Meter, order

huey = SqliteHuey(filename="huey.db", results=False, fsync=os.environ["BENCH_FSYNC"] == "True")
meter = Meter(exit_when_done=True)


@huey.task()
def count(order):
    meter.tick()


def fill():
    for number in range(meter.count):
        count(order(number))


def consume():
    huey.create_consumer(workers=1, periodic=False).run()
