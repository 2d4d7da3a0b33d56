import asyncio
import concurrent.futures
from contextlib import contextmanager

import aiormq
import pytest

from tests.support.brokers import QuorumRabbit, Rabbit
from tests.support.fleet import Fleet
from tests.support.processes import Project
from tests.support.rabbitmq_server import RabbitServer


@pytest.fixture
def broker(request, rabbitmq):
    """On classic queues, unless the test or its module is marked `ON_QUORUM` or `ON_BOTH`."""
    kinds = {"classic": Rabbit, "quorum": QuorumRabbit}
    if "own_server" in request.fixturenames:
        rabbitmq = request.getfixturevalue("own_server")
    return kinds[getattr(request, "param", "classic")](rabbitmq)


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """To restart, which takes the shared one long once it has hundreds of quorum queues."""
    with RabbitServer(tmp_path_factory.mktemp("RabbitServer")) as server:
        yield server


@pytest.fixture
def other_client(broker):
    """Calls a method of a plain aiormq channel."""

    def call(method, *args, **kwargs):
        async def main():
            async with aiormq.connect(broker.url.removesuffix("%2f")) as connection:
                return await getattr(await connection.channel(), method)(*args, **kwargs)

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, main()).result()

    return call


@pytest.fixture
def fleet(broker, tmp_path):
    with Project(tmp_path) as project:
        yield lambda dsn=broker.dsn, **options: Fleet(project, dsn, **options)


@pytest.fixture
def memory_alarm(rabbitmq):
    @contextmanager
    def raised():
        rabbitmq.evaluate("ok = vm_memory_monitor:set_vm_memory_high_watermark(0)")
        rabbitmq.evaluate("[_ | _] = rabbit_alarm:get_alarms()")  # it has told the connections
        try:
            yield
        finally:
            rabbitmq.evaluate("ok = vm_memory_monitor:set_vm_memory_high_watermark(0.6)")

    return raised
