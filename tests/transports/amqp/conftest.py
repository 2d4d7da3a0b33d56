import asyncio
import concurrent.futures

import aiormq
import pytest

from tests.support.brokers import Rabbit


@pytest.fixture
def broker(rabbitmq):
    return Rabbit(rabbitmq)


@pytest.fixture
def other_client(rabbitmq):
    """Calls a method of a plain aiormq channel."""

    def call(method, *args, **kwargs):
        async def main():
            async with aiormq.connect(f"amqp://guest:guest@{rabbitmq.address}/") as connection:
                return await getattr(await connection.channel(), method)(*args, **kwargs)

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, main()).result()

    return call
