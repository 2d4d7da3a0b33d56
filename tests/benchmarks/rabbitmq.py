import tempfile
import uuid
from pathlib import Path

from tests.support import symfony
from tests.support.rabbitmq_server import RabbitServer

from . import ours
from .harness import Contender, Goal, compare

COUNT = 30_000


def run(rounds):
    with tempfile.TemporaryDirectory() as folder, RabbitServer(Path(folder)) as server:

        def dsn(queue):
            return f"amqp://guest:guest@{server.address}/%2f/{queue}"

        def nexus_trio(trial):
            return ours.consume(trial, dsn(uuid.uuid4().hex))

        def bare(trial):
            ours.send(trial, dsn(queue := uuid.uuid4().hex))
            return trial.call("rabbitmq_bare:consume", server.address, queue)

        contenders = [
            Contender("nexus-trio", COUNT, nexus_trio),
            Contender("bare aiormq", 10_000, bare),
            symfony.contender(lambda: dsn(uuid.uuid4().hex), 5000),
        ]
        goals = [Goal("nexus-trio", "bare aiormq", 0.8), Goal("nexus-trio", "Symfony", 1)]
        compare("RabbitMQ", contenders, goals, rounds)
