import tempfile
import uuid
from pathlib import Path

from tests.support.kafka_server import KafkaServer

from . import ours
from .harness import Contender, Goal, compare


def run(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        KafkaServer(Path(folder), tuned_for_tests=False) as server,
    ):

        def dsn(topic):
            return f"kafka://{server.address}/{topic}?group={topic}"

        def nexus_trio(trial):
            return ours.consume(trial, dsn(uuid.uuid4().hex))

        def faststream(trial, batch):
            ours.send(trial, dsn(topic := uuid.uuid4().hex))
            return trial.call("peer_faststream:kafka", server.address, topic, batch)

        contenders = [
            Contender("nexus-trio", 100_000, nexus_trio),
            ours.keyed_contender(lambda: dsn(uuid.uuid4().hex)),
            Contender("FastStream", 3000, lambda trial: faststream(trial, batch=False)),
            Contender("FastStream, batches of 500", 100_000, lambda t: faststream(t, batch=True)),
        ]
        goals = [Goal("nexus-trio", "FastStream", 20), Goal(ours.KEYED, "nexus-trio", 0.5)]
        compare("Kafka", contenders, goals, rounds)
