from tests.support import symfony

from . import ours
from .brokers import fresh, open_brokers
from .harness import Comparison, Contender, Goal


def comparisons():
    with open_brokers("RabbitMQ") as brokers:
        broker = brokers["RabbitMQ"]

        def bare(trial):
            ours.send(trial, broker(queue := fresh()))
            return trial.call("rabbitmq_bare:consume", broker.server.address, queue)

        def celery(trial):
            url = f"amqp://guest:guest@{broker.server.address}//"
            trial.call("peer_celery:fill", url, queue := fresh())
            return trial.call("peer_celery:consume", url, queue, "count")

        contenders = [
            ours.plain(broker, count=20_000),
            Contender("bare aiormq", 10_000, bare),
            Contender("Celery", 3000, celery),
            symfony.contender(broker, 5000),
        ]
        goals = [Goal(ours.PLAIN, "bare aiormq", 0.8), Goal(ours.PLAIN, "Symfony", 1)]
        yield Comparison("RabbitMQ", contenders, goals)
