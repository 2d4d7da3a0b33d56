from tests.support import symfony

from . import ours
from .brokers import fresh, open_brokers
from .harness import Contender, Goal, compare


def run(rounds):
    with open_brokers("RabbitMQ") as brokers:
        broker = brokers["RabbitMQ"]

        def bare(trial):
            ours.send(trial, broker(queue := fresh()))
            return trial.call("rabbitmq_bare:consume", broker.server.address, queue)

        contenders = [
            ours.plain(broker, count=20_000),
            Contender("bare aiormq", 10_000, bare),
            symfony.contender(broker, 5000),
        ]
        goals = [Goal(ours.PLAIN, "bare aiormq", 0.8), Goal(ours.PLAIN, "Symfony", 1)]
        compare("RabbitMQ", contenders, goals, rounds)
