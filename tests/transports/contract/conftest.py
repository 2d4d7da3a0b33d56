"""Each test here runs on every broker."""

import pytest
import trio.testing

from tests.support.brokers import BROKERS


@pytest.fixture(params=BROKERS, ids=lambda kind: kind.__name__.lower())
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def clock(kind):
    return trio.testing.MockClock(autojump_threshold=0) if kind.virtual_time else None


@pytest.fixture
def broker(kind, request):
    return kind(request.getfixturevalue(kind.fixture))


@pytest.fixture
async def transport(broker):
    async with broker.open() as transport:
        yield transport
