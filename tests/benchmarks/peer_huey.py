"""huey on SQLite with its fastest settings: no results, no fsync, one worker thread."""

from huey import SqliteHuey

from .meter import Meter, order

huey = SqliteHuey(filename="huey.db", results=False, fsync=False)
meter = Meter(exit_when_done=True)


@huey.task()
def count(order):
    meter.tick()


def fill():
    for number in range(meter.count):
        count(order(number))


def consume():
    huey.create_consumer(workers=1, periodic=False).run()
