import pytest

from tests.messenger.rig import open_queue


@pytest.fixture
async def queue():
    async with open_queue() as transport:
        yield transport
