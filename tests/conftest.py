import os
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

from tests.support.kafka_server import KafkaServer
from tests.support.postgresql_server import PgBouncer, QuickPostgresqlServer
from tests.support.rabbitmq_server import RabbitServer
from tests.support.redis_server import RedisServer
from tests.support.servers import Unavailable

# The same examples on every run, so that a failure is the code's doing and not luck's.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@contextmanager
def running(kind, tmp_path_factory, *arguments):
    try:
        server = kind(tmp_path_factory.mktemp(kind.__name__), *arguments)
    except Unavailable as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
    with server:
        yield server


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """Shared by all tests, so each uses topics of its own, and restarts it if it stops it."""
    with running(KafkaServer, tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql(tmp_path_factory):
    with running(QuickPostgresqlServer, tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(tmp_path_factory, postgresql):
    with running(PgBouncer, tmp_path_factory, postgresql) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with running(RedisServer, tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with running(RabbitServer, tmp_path_factory) as server:
        yield server


@pytest.fixture(params=["trio", "asyncio"])
def loop(request):
    """For a test of handlers that must hold on either loop. It waits through anyio."""
    return request.param
