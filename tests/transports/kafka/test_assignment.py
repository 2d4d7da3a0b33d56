"""Commits, against a consumer that only notes them. No broker is needed."""

import asyncio
import itertools
import time
from unittest.mock import AsyncMock, Mock

from aiokafka import TopicPartition

from nexus_trio.transports.dsn import Dsn
from nexus_trio.transports.kafka.assignment import Assignment
from nexus_trio.transports.kafka.ledger import Ledger
from nexus_trio.transports.kafka.settings import Settings


def test_nothing_is_committed_if_the_partitions_go_while_a_commit_rests(monkeypatch):
    """aiokafka refuses an empty commit with a `ValueError`, which would end the member's upkeep."""
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)  # every commit is costly
    consumer = Mock(commit=AsyncMock())

    async def main():
        settings = Settings.from_dsn(Dsn.parse("kafka://localhost:9092/t?group=g"))
        assignment = Assignment(consumer, settings, on_recall=Mock())
        assignment.own(TopicPartition("t", 0), Ledger(0))
        [partition] = assignment.partitions.values()
        for _ in range(2):
            await assignment.commit()
            partition.touch([])
        asyncio.get_running_loop().call_soon(assignment.drop, [partition])
        await assignment.commit()

    asyncio.run(main())
    assert [len(call.args[0]) for call in consumer.commit.await_args_list] == [1, 1]
