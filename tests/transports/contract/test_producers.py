"""`Producer` and `AsyncProducer` on every broker."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from nexus_trio import AsyncProducer, Endpoint, Producer
from tests.support.brokers import Note, assert_counts, needs, notes, numbers, take


@pytest.fixture
def endpoint(broker):
    return Endpoint(broker.dsn, options=broker.options())


async def test_threads_and_both_loops_share_a_producer_and_get_the_ids(transport, endpoint):
    def from_threads():
        with Producer(endpoint) as producer, ThreadPoolExecutor(8) as threads:
            ids = list(threads.map(producer.send, notes(40)))
            return ids + producer.send_many([Note(40), Note(41)], key="a", headers={"b": "c"})

    async def from_asyncio():
        return await asyncio.gather(*(shared.send(Note(n)) for n in range(42, 60)))

    async with AsyncProducer(endpoint) as shared:
        ids = await trio.to_thread.run_sync(from_threads)
        ids += await trio.to_thread.run_sync(asyncio.run, from_asyncio())
        ids.append(await shared.send(Note(60)))
    taken = dict(zip(numbers(found := await take(transport, 61)), found, strict=True))
    assert [taken[number].message_id for number in range(61)] == ids
    assert (taken[41].key, taken[41].headers["b"]) == (b"a", "c")


async def test_a_producer_can_delay(broker, transport, endpoint):
    needs(broker, "has_delays")
    async with AsyncProducer(endpoint) as producer:
        await producer.send(Note(1), delay=600)
    with Producer(endpoint) as producer:
        for number in range(3):
            producer.send(Note(number), delay=600)
    await assert_counts(transport, delayed=4)


FORKING = """
import gc, os, sys
from nexus_trio import Producer
from tests.support.brokers import Note

producer = Producer(sys.argv[1])
producer.send(Note(0))
for number in (1, 2):
    if not os.fork():
        producer.send(Note(number))
        gc.collect()
        sys.exit()
assert [os.wait()[1], os.wait()[1]] == [0, 0]
producer.send(Note(3))
"""


async def test_it_works_on_both_sides_of_a_fork_and_need_not_be_closed(broker, transport):
    if broker.virtual_time:
        pytest.skip("a queue in memory belongs to one process")
    done = await trio.run_process(
        [sys.executable, "-W", "error", "-c", FORKING, broker.dsn],
        cwd=os.getcwd(), capture_stdout=True, stderr=subprocess.STDOUT, check=False,
    )  # fmt: skip
    assert (done.returncode, done.stdout.decode()) == (0, "")
    assert sorted(numbers(await take(transport, 4))) == [0, 1, 2, 3]
