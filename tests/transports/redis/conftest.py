import pytest

from tests.support.brokers import Redis
from tests.support.redis_server import RedisServer


@pytest.fixture
def broker(redis_server):
    return Redis(redis_server)


@pytest.fixture
async def transport(broker):
    async with broker.open() as transport:
        yield transport


@pytest.fixture
def own_broker(redis_server, tmp_path_factory):
    """On a server of its own, to kill, freeze or fill. `redis_server` skips if there is none."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield Redis(server)
