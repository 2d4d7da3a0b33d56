"""What the runs that are too long for the test suite share: a broker, and a command line."""

import argparse
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from confluent_kafka.admin import AdminClient, NewTopic

from .brokers import Kafka, Postgresql, Rabbit, Redis, Sqlite
from .kafka_server import KafkaServer
from .postgresql_server import PostgresqlServer
from .processes import Project
from .rabbitmq_server import RabbitServer
from .redis_server import RedisServer

KINDS = {
    "sqlite": (Sqlite, None),
    "postgresql": (Postgresql, PostgresqlServer),
    "redis": (Redis, RedisServer),
    "rabbitmq": (Rabbit, RabbitServer),
    "kafka": (Kafka, KafkaServer),
}


@contextmanager
def open_broker(name):
    """Gives a function that makes a fresh queue, the server if there is one, and a project."""
    kind, make_server = KINDS[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = make_server and stack.enter_context(make_server(_new_folder(folder)))

        def new_queue():
            broker = kind(server or _new_folder(folder))
            if kind is Kafka:
                admin = AdminClient({"bootstrap.servers": server.address, "log_level": 0})
                admin.create_topics([NewTopic(broker.topic, 6)])[broker.topic].result()
            return broker

        yield new_queue, server, stack.enter_context(Project(folder))


def _new_folder(parent):
    return Path(tempfile.mkdtemp(dir=parent))


def main(session, run, brokers=tuple(KINDS), **numbers):
    """Call `run` for each chosen broker. `numbers` are its options, with their defaults."""
    parser = argparse.ArgumentParser(prog=f"nox -s {session} --")
    parser.add_argument("brokers", nargs="*", metavar="BROKER", help=f"of: {', '.join(brokers)}")
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    names = options.pop("brokers") or brokers
    if unknown := set(names) - set(brokers):
        parser.error(f"no such broker: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that all it started is stopped
    passed = [run(name, **options) for name in names]
    sys.exit(not all(passed))
