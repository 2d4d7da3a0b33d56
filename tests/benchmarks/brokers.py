"""Real brokers on loopback, for the length of a suite."""

import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import attrs

from tests.support.kafka_server import KafkaServer
from tests.support.postgresql_server import PostgresqlServer
from tests.support.rabbitmq_server import RabbitServer
from tests.support.redis_server import RedisServer

_KINDS = {
    "SQLite": (None, "sqlite:///{folder}/{name}.db"),
    "PostgreSQL": (PostgresqlServer, "postgresql://postgres:postgres@{address}/?queue={name}"),
    "Redis": (
        lambda folder: RedisServer(folder, persistent=False),
        "redis://{address}/{name}/bench",
    ),
    "RabbitMQ": (RabbitServer, "amqp://guest:guest@{address}/%2f/{name}"),
    "Kafka": (
        lambda folder: KafkaServer(folder, tuned_for_tests=False),
        "kafka://{address}/{name}?group={name}",
    ),
}


@attrs.frozen
class Broker:
    start: object
    template: str
    folder: Path

    @cached_property
    def server(self):
        """It starts when it is first needed, so a run of a few contenders starts only theirs."""
        return self.start(self.folder)

    def __call__(self, name=None):
        """The DSN of a queue; with no name, of a fresh one."""
        address = self.server and self.server.address
        return self.template.format(address=address, folder=self.folder, name=name or fresh())


def fresh():
    return uuid.uuid4().hex


@contextmanager
def open_brokers(*names):
    with ExitStack() as stack:

        def start(make, folder):
            return make and stack.enter_context(make(folder))

        brokers = {}
        for name in names:
            make, template = _KINDS[name]
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            brokers[name] = Broker(partial(start, make), template, folder)
        yield brokers
