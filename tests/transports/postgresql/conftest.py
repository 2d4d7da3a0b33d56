import pytest

from tests.support.brokers import Postgresql


@pytest.fixture
def broker(postgresql):
    return Postgresql(postgresql)


@pytest.fixture
async def transport(broker):
    async with broker.open() as transport:
        yield transport
